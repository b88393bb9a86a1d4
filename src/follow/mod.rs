//! Following a name: one set of tensors, behind whose addresses each new snapshot is mapped.
//!
//! A thread of the follower's own holds and imports each version as it is published. A caller's
//! thread switches to one only once it is finished, and only after all of the process's GPU work.
//! The mapped version stays held for as long as a tensor lives, so its owner never writes to it. If
//! the owner dies, a finished version stays valid, and an unfinished one is reported.
//!
//! Lock order: the follower's state, the mapped version, then a window. The inbox is locked alone,
//! and no version is dropped under it.

mod form;
mod version;
mod inbox;
mod windows;
mod updater;

pub use updater::Updater;
