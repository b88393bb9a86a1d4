//! Storages and views.

mod numbering;
mod view;
mod value;
mod allocate;
mod wrap;

pub use allocate::{allocate, empty, empty_in};
pub use numbering::Numbering;
pub use value::{LocalValue, Opened, PickStream, Receiver, Storage, Untyped};
pub use view::{Claim, View, ViewHandle};
pub use wrap::{foreign_view, from_pointer, locate, map_ipc_handle, open_ipc_handle};
