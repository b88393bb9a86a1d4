//! A value into an entry, and back: by a token, by a name, or as a channel's frame.
//!
//! The way out is `builder`: describe what can stay, copy the rest, enqueue the fences, open the
//! entry. So whoever can see an entry can wait for its data without this process's CPU. The way in
//! is `open`: hold, check, map, spend an open, enqueue the waits. A refusal therefore spends
//! nothing.
//!
//! It runs on callers' threads. Lock order: the published names or the versions that were given,
//! then the directory's locks. An old token is revoked after both are released, since that may take
//! the GIL.

mod explain;
mod stats;
mod versions;
mod tokens;
mod builder;
mod export;
mod publish;
mod mapping;
mod description;
mod open;

pub use builder::{ManifestBuilder, Placement};
pub use description::Description;
pub use explain::{describe, explain};
pub use export::{ShareOptions, share};
pub use open::{Inquiry, Opening, TIME_TO_APPEAR, open};
pub use publish::{check_free, publish, unpublish};
pub use stats::stats;
pub use tokens::{revoke, wait_opened, wait_released};
pub use versions::{Listing, highest, wait_published};
