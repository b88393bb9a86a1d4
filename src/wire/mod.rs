//! Bytes between processes.

mod bounded;
mod dtype;
mod layout;
pub mod message;
mod label;
mod manifest;
mod name;
mod token;
mod tree;

#[cfg(test)]
mod tests;

pub use dtype::{DlType, Dtype};
pub use label::{Label, Meta};
pub use layout::{Dims, Layout, MAX_DIMENSIONS};
pub use manifest::{
    Body, FENCE_WORDS, Fence, Few, GpuRef, MAX_MANIFEST, Manifest, Route, SegmentId, SegmentRef,
    StorageRef, WIRE_VERSION,
};
pub use name::{Name, Pattern, TokenOrName, decode_text};
pub use token::{EntryId, PeerId, Token};
pub use tree::{MAX_DEPTH, MAX_NODES, Node, Reach, Tree};
