//! Other processes: where they meet, what they hold, and noticing their death.
//!
//! Three threads start on first need. The service thread answers sockets and releases the waits
//! on a dead peer; it makes no CUDA call and takes no lock that is held across one. The sweeper
//! drops what we exported, which may need the GIL. The reaper ends leases and unmaps.

pub mod directory;
pub mod report;
mod service;
mod request_socket;

pub use directory::{Directory, FOLLOWER, PEER, SEEN, VALUE};
pub use report::command_of;
pub use request_socket::{RequestSocket, bad_answer, owner_gone};
pub use service::{ChannelHandler, JoinRequest, ReaderHandler, Service, Watched};
