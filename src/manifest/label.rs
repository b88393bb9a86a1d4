//! What a frame carries beside its data.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::{Few, Node, Tree};
use crate::Result;

const LARGEST_META: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub timestamp_ns: i64,
    /// A tree with no tensors.
    pub meta: Tree,
}

impl Label {
    pub fn new(timestamp_ns: i64, meta: Option<Tree>) -> Result<Self> {
        let none = || Tree { nodes: smallvec![Node::None], tensors: Few::new() };
        let label = Self { timestamp_ns, meta: meta.unwrap_or_else(none) };
        label.check().map_err(|why| {
            error!(
                InvalidArgument,
                "this meta cannot be sent: {why}. Put it into the frame's tree."
            )
        })?;
        Ok(label)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.meta.nodes[..] == [Node::None] && self.meta.tensors.is_empty() {
            return Ok(());
        }
        if !self.meta.tensors.is_empty() {
            return Err("it holds a tensor".into());
        }
        let counter = postcard::ser_flavors::Size::default();
        match postcard::serialize_with_flavor(&self.meta, counter) {
            Ok(size) if size <= LARGEST_META => self.meta.check(|_| None),
            size => Err(format!("it takes {} bytes, and the limit is 64 KiB", size.unwrap_or(0))),
        }
    }
}
