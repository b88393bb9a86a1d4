//! Fences: 64-bit words in a shared host page, written and awaited by GPU streams.
//!
//! Unlike a wait on an IPC event, a wait on a word can be released when its writer dies.

mod word;
mod page;
mod signals;

use std::sync::atomic;

pub use page::{FencePage, file_of};
pub use signals::OwnFences;
pub use word::Progress;
