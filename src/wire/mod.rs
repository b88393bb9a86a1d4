//! Bytes between processes.

mod bounded;
mod dtype;
mod layout;
mod token;
mod name;
mod tree;
mod label;
mod manifest;
pub mod message;
pub mod report;

#[cfg(test)]
mod tests;

pub use bounded::Few;
pub use dtype::{DlType, Dtype};
pub use label::{Label, Meta};
pub use layout::{Dims, Layout, MAX_DIMENSIONS};
pub use manifest::{
    Body, FENCE_WORDS, Fence, GpuRef, MAX_MANIFEST, Manifest, Route, SegmentId, SegmentRef,
    StorageRef,
};
pub use name::{Name, Pattern, TokenOrName, decode_text};
pub use token::{EntryId, PeerId, Token};
pub use tree::{MAX_DEPTH, MAX_NODES, Node, Reach, Tree};
