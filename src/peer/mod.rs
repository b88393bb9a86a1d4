//! Other processes: where they meet, what they hold, and noticing their death.
//!
//! Three threads start on first need. The service thread answers sockets and releases the waits
//! on a dead peer; it makes no CUDA call and takes no lock that is held across one. The sweeper
//! drops what we exported, which may need the GIL. The reaper ends leases and unmaps.

pub mod directory;
mod dropper;
mod entry;
mod exports;
mod hold;
mod lease;
mod line;
mod link;
mod owner;
pub mod reaper;
pub mod report;
mod service;
mod state;
pub mod wire;

use std::sync::atomic;

pub use entry::MAX_BODY;
pub use exports::{Export, GRACE, KeepAlive, Standing};
pub use hold::{Hold, PeerFence, StreamWait};
pub use lease::{Kept, Lease, Tally};
pub use line::{RequestSocket, bad_answer};
pub use link::OwnerConnection;
pub use owner::Owner;
pub use service::{ChannelHandler, JoinRequest, Service, Watched};
pub use state::{MAX_OPENS, Status};
