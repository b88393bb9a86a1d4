//! Channels: frames from one writer to any number of readers, through a bounded ring.
//!
//! A frame is a table entry like a token's, with the same fences and leases. The ring only says
//! which entries are the latest, and a bell wakes whoever sleeps on it.

mod bell;
mod feed;
mod finder;
mod frame;
mod hub;
mod inbox;
mod names;
mod pace;
mod pages;
mod reader;
mod ring;
mod slots;
mod sources;
mod subscriber;
mod upstream;
mod waiting;
mod writer;

use std::sync::atomic;

pub use frame::{Completion, Frame};
pub use names::all as writers;
pub use reader::{Reader, ReaderOptions};
pub use writer::{DEFAULT_DEPTH, Loan, Writer};

use crate::os::futex;
pub use crate::peer::wire::Mode;
