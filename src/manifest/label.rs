//! What a frame carries beside its data.

use serde::{Deserialize, Serialize};

use super::{Few, Node, Tree};
use crate::Result;

const LARGEST_META: usize = 64 << 10;
/// The encoding of one node, which is `None`, and no tensors.
const NO_META: [u8; 3] = [1, 1, 0];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub timestamp_ns: i64,
    /// A tree with no tensors.
    pub meta: Tree,
}

impl Label {
    #[inline]
    pub fn new(timestamp_ns: i64, meta: Option<Tree>) -> Result<Self> {
        let Some(meta) = meta else { return Ok(Self::bare(timestamp_ns)) };
        let label = Self { timestamp_ns, meta };
        label.check().map_err(|why| {
            error!(
                InvalidArgument,
                "this meta cannot be sent: {why}. Put it into the frame's tree."
            )
        })?;
        Ok(label)
    }

    #[inline]
    fn bare(timestamp_ns: i64) -> Self {
        Self { timestamp_ns, meta: Tree { nodes: [Node::None].into(), tensors: Few::new() } }
    }

    fn has_meta(&self) -> bool {
        !matches!((&self.meta.nodes[..], &self.meta.tensors[..]), ([Node::None], []))
    }

    pub fn append_to(&self, body: &mut Vec<u8>) {
        if self.has_meta() {
            *body = postcard::to_extend(self, std::mem::take(body)).expect("a vector takes it");
        } else {
            let mut time = [0; 10];
            body.extend(&*postcard::to_slice(&self.timestamp_ns, &mut time).expect("it has room"));
            body.extend(NO_META);
        }
    }

    /// A peer's bytes as a checked label.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match postcard::take_from_bytes(bytes).ok()? {
            (timestamp_ns, rest) if rest == NO_META => Some(Self::bare(timestamp_ns)),
            _ => postcard::from_bytes(bytes).ok().filter(|label: &Self| label.check().is_ok()),
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if !self.has_meta() {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_short_ways_agree_with_postcard() {
        let text = Tree { nodes: [Node::Str("meta".into())].into(), tensors: Few::new() };
        for (time, meta) in [(i64::MIN, None), (7, None), (7, Some(text))] {
            let (label, mut bytes) = (Label::new(time, meta).unwrap(), Vec::new());
            label.append_to(&mut bytes);
            assert_eq!(bytes, postcard::to_stdvec(&label).unwrap());
            assert_eq!(Label::decode(&bytes[..bytes.len() - 1]), None);
            assert_eq!(Label::decode(&bytes), Some(label));
        }
    }
}
