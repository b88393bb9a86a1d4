//! One value from one process to others: by a token, by a name, or as a channel's frame.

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
pub use open::{Opening, TIME_TO_APPEAR, open};
pub use publish::{check_free, publish, unpublish};
pub use stats::stats;
pub use tokens::{revoke, wait_opened, wait_released};
pub use versions::{Listing, highest, wait_published};
