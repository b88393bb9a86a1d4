//! The sending end of a channel.

mod pace;
mod slots;
mod template;
mod subscriber;
mod state;
mod writer;

pub use writer::{DEFAULT_DEPTH, Loan, Writer};
