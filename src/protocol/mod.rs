//! Lock-free shared pages.

pub mod fence;
mod ring;
mod bell;
mod state;
mod entry;

use std::sync::atomic;

use crate::os::futex;

pub use bell::Bell;
pub use entry::{Entry, Holds, MAX_BODY, MAX_ENTRIES, Table, damaged};
pub use fence::{FencePage, OwnFences, Progress};
pub use ring::{Ring, RingCell, Seat};
pub use state::{
    Adoption, EntryState, MAX_OPENS, StateWord, Status, is_held, lower_hold, raise_hold,
};
