//! One value from one process to others: by a token, by a name, or as a channel's frame.

mod allocate;
mod anchor;
mod copy;
mod dense;
mod explain;
mod export;
mod numbering;
mod open;
mod parcel;
mod plain;
mod publish;
mod relocate;
mod stats;
mod strides;
mod value;
mod versions;
mod view;
mod wait;
mod wrap;

pub use allocate::{allocate, empty, empty_in};
pub use anchor::Anchor;
pub use dense::{Access, Dense};
pub use explain::describe;
pub use export::{Framing, Options, Slots, share, share_frame};
pub use open::{Description, Fetch, Opening, open};
pub use parcel::{Parcel, Payload, Piece};
pub use plain::{Known, Prepared};
pub use publish::{check_free, publish, unpublish};
pub use stats::stats;
pub use value::{Opened, Receiver, Storage, Streams, Value};
pub use versions::{Listing, wait_published};
pub use view::{Handle, View};
pub use wait::{revoke, wait, wait_finished, wait_opened, wait_released};
pub use wrap::{foreign_view, from_pointer, locate, map_ipc_handle, open_ipc_handle};
