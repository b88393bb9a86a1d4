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
mod report;

#[cfg(test)]
mod tests;

pub use bounded::{Few, at_most, bounded};
pub use dtype::{DlType, Dtype};
pub use label::{Label, Meta};
pub use layout::{Dims, Layout, MAX_DIMENSIONS};
pub use manifest::{
    Body, FENCE_WORDS, Fence, GpuRef, MAX_MANIFEST, Manifest, Route, SegmentId, SegmentRef,
    StorageRef,
};
pub use message::{KnownRequests, MEETING_VERSION, Mode, Reply, Request};
pub use name::{Name, Pattern, TokenOrName, decode_text};
pub use report::{ChannelReport, EntryReport, MemoryUse, ReaderReport, Report, Subject};
pub use token::{EntryId, PREFIX, PeerId, Token};
pub use tree::{MAX_DEPTH, MAX_LEAVES, MAX_NODES, Node, Reach, Tree};
