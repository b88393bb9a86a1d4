//! The sending end of a channel.

mod pace;
mod slots;
mod template;
mod state;
mod subscriber;
mod writer;

pub use template::BodyPrefix;
pub use writer::{DEFAULT_DEPTH, Loan, Writer};
