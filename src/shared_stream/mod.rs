//! One ordered stream for many processes: fences alone, and a lock that says whose turn it is.
//!
//! Only the member whose turn it is writes the ledger. A block's work follows every earlier block
//! that is unfinished. A block that a death cut short is reported once to each member, and the
//! stream goes on.
//!
//! A cleaning may remove the file. No block begins on it then. Each member sees its blocks out and
//! moves to a new file, where none begins while a beacon tells of one on the old.
//!
//! Callers' threads enter and leave blocks. The marker notes in the file that this process's blocks
//! have finished, and makes no CUDA call. The upkeep moves idle members.
//!
//! Lock order: the turn, which is held for a whole block, the memberships, then a member's state.
//! Dropping a member takes both, so none is dropped under either.

mod turns;
mod ledger;
mod member;

pub use member::{Member, open_blocks};
