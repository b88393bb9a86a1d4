//! One ordered stream for many processes: fences alone, and a lock that says whose turn it is.

mod ledger;
mod member;
mod turns;

pub use member::Member;
