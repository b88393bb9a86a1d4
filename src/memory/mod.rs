//! Segments: allocations that another process can map, by one of three routes.

pub mod lent;
mod identity;
mod segment;
pub mod cache;
mod foreign;
mod import;
mod pool;
mod scratch;
mod trim;

pub use foreign::export_foreign;
pub use identity::{own_id, random_id};
pub use import::import;
pub use pool::PoolBlock;
pub use scratch::Scratch;
pub use segment::{Part, Role, Segment};
pub use trim::trim;
