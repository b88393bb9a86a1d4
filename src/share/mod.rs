//! One value from one process to others: by a token, by a name, or as a channel's frame.

mod explain;
mod stats;
mod versions;
mod tokens;
mod description;
mod export;
mod open;
mod publish;
mod builder;

pub use description::Description;
pub use explain::describe;
pub use export::{Framing, ShareOptions, Slots, share, share_frame};
pub use open::{Located, Opening, TIME_TO_APPEAR, open};
pub use publish::{check_free, publish, unpublish};
pub use stats::stats;
pub use tokens::{revoke, wait, wait_finished, wait_opened, wait_released};
pub use versions::{Listing, wait_published};
