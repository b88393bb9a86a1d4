//! Channels: frames from one writer to any number of readers, through a bounded ring.
//!
//! A frame is a table entry like a token's, with the same fences and leases. The ring only says
//! which entries are the latest, and a bell wakes whoever sleeps on it.

pub mod names;
mod pages;
mod upstream;
mod waiting;
mod plain;
mod writer;
mod reader;

pub use reader::{Completion, Frame, Reader, ReaderOptions};
pub use writer::{DEFAULT_DEPTH, Loan, Writer};
