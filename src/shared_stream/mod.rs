//! One ordered stream for many processes: fences alone, and a lock that says whose turn it is.

mod turns;
mod ledger;
mod member;

pub use member::Member;
