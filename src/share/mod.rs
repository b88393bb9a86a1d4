//! One value from one process to others: by a token, by a name, or as a channel's frame.

mod allocate;
mod copy;
mod export;
mod numbering;
mod open;
mod publish;
mod relocate;
mod stats;
mod value;
mod view;
mod wait;
mod wrap;

pub use allocate::{allocate, empty, empty_in};
pub use export::{Framing, Options, Slots, share, share_frame};
pub use open::{Description, Fetch, Opening, open};
pub use publish::{publish, unpublish};
pub use stats::stats;
pub use value::{Opened, Receiver, Storage, Streams, Value};
pub use view::{Handle, View};
pub use wait::{revoke, wait, wait_finished, wait_opened, wait_released};
pub use wrap::{from_pointer, open_ipc_handle};
