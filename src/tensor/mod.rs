//! Storages and views.

mod numbering;
mod view;
mod value;
mod allocate;
mod wrap;
mod wait;

pub use allocate::{BlockRequest, allocate, empty};
pub use numbering::Numbering;
pub use value::{LocalValue, Opened, PickStream, Receiver, Storage, Untyped, refusal};
pub use view::{Claim, Located, View, ViewHandle};
pub use wait::{wait, wait_finished};
pub use wrap::{from_pointer, locate, map_ipc_handle, open_ipc_handle};
