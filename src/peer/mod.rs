//! Meeting other processes, and noticing their death.
//!
//! It owns the directory, this process's socket in it, and the service thread. End-of-file on a
//! socket is the only sign of a death, so a live process never hangs up on a reader. What a request
//! means is up to later folders, which register handlers.
//!
//! The service thread must always be free to release the GPU waits on a dead peer. So neither it
//! nor a handler blocks, calls CUDA, takes the GIL, or takes a lock that is held across one of
//! those. Callers' threads ask the questions and read the answers themselves.
//!
//! Lock order: the directory's file lock, its draft, then its own links. The service's parties and
//! channels are locked only to look one up, and never while a handler runs.

pub mod directory;
pub mod report;
mod parts;
mod service;
mod request_socket;

pub use directory::{Directory, FOLLOWER, PEER, SEEN, VALUE};
pub use report::command_of;
pub use request_socket::{RequestSocket, bad_answer, owner_gone};
pub use service::{ChannelHandler, JoinRequest, ReaderHandler, Service, Watched};
