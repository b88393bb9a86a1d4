//! Channels: frames from one writer to any number of readers, through a bounded ring.
//!
//! A frame is a table entry like a token's, with the same fences and leases. The ring only says
//! which entries are the latest, and a bell wakes whoever sleeps on it. So a frame that is held is
//! never overwritten, however far the writer has gone on.
//!
//! The files here are what both ends agree on. `writer` and `reader` do not import each other, and
//! each gives its threads and locks.

pub mod names;
mod pages;
mod upstream;
mod waiting;
mod plain;
mod writer;
mod reader;

pub use reader::{Completion, Frame, Reader, ReaderOptions};
pub use writer::{DEFAULT_DEPTH, Loan, Writer};
