//! What this process holds of others.

mod dropper;
pub mod reaper;
mod connection;
mod hold;
mod lease;

pub use connection::OwnerConnection;
pub use hold::{Hold, PeerFence, StreamWait};
pub use lease::{Kept, Lease, Tally};
