//! What a tree's nodes were, beyond dicts, lists, tuples, scalars and tensors.
//!
//! They travel after the bytes that an earlier release reads, so it sees the plain parts. So does
//! every language but Python, which alone gives the texts a meaning.

use serde::{Deserialize, Serialize};

use super::{Few, at_most, codec};

/// Leaves, keys and containers together.
pub const MAX_NODES: usize = 4_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TagText(#[serde(deserialize_with = "codec::text")] pub Box<str>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tags {
    #[serde(deserialize_with = "at_most::<_, _, MAX_NODES>")]
    pub texts: Few<TagText>,
    /// The numbers of a node and of its text, in pre-order. Of a node's several, the outermost is
    /// the first.
    #[serde(deserialize_with = "at_most::<_, _, MAX_NODES>")]
    pub nodes: Few<(u32, u32)>,
}

/// Most trees have none, and a small tree moves faster from call to call.
pub type Types = Option<Box<Tags>>;

impl Tags {
    pub fn check(&self, nodes: usize) -> Result<(), String> {
        let exists = |&(node, text): &(u32, u32)| {
            (node as usize) < nodes && (text as usize) < self.texts.len()
        };
        let is_sound = self.nodes.iter().all(exists) && self.nodes.is_sorted_by_key(|tag| tag.0);
        is_sound.then_some(()).ok_or_else(|| "a type is of a node that is not there".into())
    }
}
