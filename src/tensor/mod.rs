//! Tensors, apart from any framework: storages on their way out, and views on their way in.
//!
//! A `Storage` keeps a framework's bytes allocated. A `View` keeps a lease, and says which claim
//! lets its bytes be shared onward. A `LocalValue` is checked before a pointer is formed from it,
//! and an `Opened` is always checked. The bindings answer two questions from here: which stream
//! (`PickStream`), and can you take this (`Receiver`).
//!
//! Callers' threads make both, and any thread may drop a view. The index of views is the one lock,
//! and nothing is locked or dropped under it.

mod numbering;
mod index;
mod view;
mod value;
mod reclaim;
mod allocate;
mod wrap;
mod wait;

pub use allocate::{BlockRequest, allocate, allocate_among, allocate_whole, empty};
pub use numbering::Numbering;
pub use reclaim::{SPARE_BLOCKS, TORCH_CACHE, empty_cache, free_mappings};
pub use value::{LocalValue, Opened, PickStream, Receiver, Storage, refusal};
pub use view::{Claim, Copied, Located, View, ViewHandle};
pub use wait::{wait, wait_finished};
pub use wrap::{from_pointer, locate, map_ipc_handle, open_ipc_handle};
