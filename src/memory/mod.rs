//! Segments: allocations that another process can map, by one of three routes.

pub mod lent;
mod segment;
pub mod cache;
mod foreign;
mod import;
mod pool;
mod scratch;

pub use foreign::export_foreign;
pub use import::import;
pub use pool::PoolBlock;
pub use scratch::Scratch;
pub use segment::{Part, Role, Segment};

use crate::os::PerProcess;
use crate::wire::PeerId;

/// This process's name among its peers.
pub fn own_id() -> PeerId {
    static ID: PerProcess<PeerId> = PerProcess::new();
    *ID.get_or(random_id)
}

pub fn random_id() -> PeerId {
    let mut id = [0; 16];
    let fill = || rustix::rand::getrandom(&mut id[..], rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(fill).expect("Linux has had getrandom since 3.17");
    PeerId(id)
}

/// Lets go of the segments that have been idle for `idle` nanoseconds. It may stall the process.
/// Returns whether any segment is left.
pub fn trim(idle: u64) -> bool {
    let (expired, any_left) = cache::take_idle(idle);
    if !expired.is_empty() {
        drop(expired);
        pool::forget_trimmed();
        foreign::forget_trimmed();
    }
    any_left
}
