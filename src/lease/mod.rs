//! What this process holds of others.

mod keep_alive;
mod dropper;
mod schedule;
mod connection;
mod hold;
mod peer_fence;
mod kept;
pub mod reaper;
mod lease;

pub use connection::OwnerConnection;
pub use hold::Hold;
pub use keep_alive::{KeepAlive, SharedKeepAlive};
pub use kept::{Kept, Owners, Remains, StreamList, lease_count, lease_counter};
pub use lease::{Lease, Tally};
pub use peer_fence::{PeerFence, StreamWait};
pub use reaper::TidyGuard;
pub use schedule::tidy_soon;
