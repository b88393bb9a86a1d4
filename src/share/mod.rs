//! Tokens and names: one value from one process to others.

mod allocate;
mod copy;
mod export;
mod numbering;
mod open;
mod publish;
mod stats;
mod value;
mod view;
mod wait;
mod wrap;

pub use allocate::empty;
pub use export::{Options, share};
pub use open::open;
pub use publish::{publish, unpublish};
pub use stats::stats;
pub use value::{Opened, Receiver, Storage, Streams, Value};
pub use view::{Handle, View};
pub use wait::{revoke, wait, wait_opened, wait_released};
pub use wrap::{from_pointer, open_ipc_handle};
