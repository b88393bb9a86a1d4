//! Dicts, lists and tuples of tensors and scalars, as a flat list in pre-order.

use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize};
use smallvec::smallvec;

use super::{Dtype, Few, Layout, MAX_NODES, Types, at_most, bounded, codec};
use crate::os::room::Meter;

pub const MAX_LEAVES: usize = 1_000_000;
/// A dimension takes 2 bytes in a manifest and 16 once decoded, so the size limit is not enough.
const MAX_DIMENSIONS_IN_ALL: usize = 8 * MAX_LEAVES;
/// Levels of containers.
pub const MAX_DEPTH: usize = 32;
/// The most memory that a node takes as an object of any binding, in its container.
pub const NODE_ROOM: usize = 192;
/// The same for a tensor, and for what the core keeps of a storage on its way in or out.
pub const TENSOR_ROOM: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    /// The next of the tree's tensors.
    Tensor,
    None,
    Bool(bool),
    Int(i64),
    /// An integer beyond 64 bits, in little-endian two's complement.
    BigInt(
        #[serde(serialize_with = "serde_bytes::serialize", deserialize_with = "codec::bytes")]
        Box<[u8]>,
    ),
    Float(f64),
    Str(#[serde(deserialize_with = "codec::text")] Box<str>),
    Bytes(
        #[serde(serialize_with = "serde_bytes::serialize", deserialize_with = "codec::bytes")]
        Box<[u8]>,
    ),
    /// Followed by that many items.
    List(u32),
    Tuple(u32),
    /// Followed by that many pairs of key and value.
    Dict(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    #[serde(deserialize_with = "at_most::<_, _, MAX_NODES>")]
    pub nodes: Few<Node>,
    #[serde(deserialize_with = "tensors")]
    pub tensors: Few<Layout>,
    /// Whatever carries the tree appends them.
    #[serde(skip)]
    pub types: Types,
}

fn tensors<'de, D: Deserializer<'de>>(input: D) -> Result<Few<Layout>, D::Error> {
    let (mut dimensions, mut meter, mut has_room) = (0, Meter::default(), true);
    let tensors = bounded(input, MAX_LEAVES, |tensor: &Layout| {
        dimensions += tensor.shape.len().max(tensor.strides.len());
        // Such a dtype is boxed, which cannot be tried.
        has_room = matches!(tensor.dtype, Dtype::Known(_)) || meter.count(TENSOR_ROOM, 0).is_ok();
        dimensions <= MAX_DIMENSIONS_IN_ALL && has_room
    });
    if has_room { tensors } else { Err(codec::lacks(dimensions.max(1) * TENSOR_ROOM)) }
}

/// What a tree's tensors reach of one storage.
#[derive(Clone)]
pub struct Reach {
    pub bytes: Range<usize>,
    /// The largest of their elements' sizes.
    pub widest: usize,
}

struct TreeCheck<'a> {
    nodes: std::slice::Iter<'a, Node>,
    leaves: usize,
    tensors: usize,
}

impl TreeCheck<'_> {
    fn item(&mut self, level: usize, is_key: bool) -> Result<(), String> {
        let (count, keyed) = match *self.nodes.next().ok_or("the tree is cut off")? {
            Node::Tensor | Node::List(_) | Node::Dict(_) if is_key => {
                return Err("a dict key is neither a scalar nor a tuple of scalars".into());
            }
            Node::List(count) | Node::Tuple(count) => (count, false),
            Node::Dict(count) => (count, true),
            ref leaf => {
                self.leaves += usize::from(!is_key);
                self.tensors += usize::from(*leaf == Node::Tensor);
                return Ok(());
            }
        };
        if level == MAX_DEPTH {
            return Err(format!("the tree is more than {MAX_DEPTH} levels deep"));
        }
        for _ in 0..count {
            if keyed {
                self.item(level + 1, true)?;
            }
            self.item(level + 1, is_key)?;
        }
        Ok(())
    }
}

impl Tree {
    #[inline]
    pub fn of(tensor: Layout) -> Self {
        Self { nodes: [Node::Tensor].into(), tensors: [tensor].into(), types: None }
    }

    /// The most memory that a binding's objects for it take.
    #[inline]
    pub fn room(&self) -> usize {
        let extra = |node: &Node| match node {
            // Python may take 4 bytes for each character, and have a narrower copy meanwhile.
            Node::Str(text) if !text.is_ascii() => 6 * text.len(),
            Node::Str(text) => text.len(),
            Node::Bytes(bytes) => bytes.len(),
            Node::BigInt(bytes) => 3 * bytes.len(),
            // Its pairs are made from a list of its items.
            Node::Dict(count) => 2 * NODE_ROOM * *count as usize,
            _ => 0,
        };
        let nodes = self.nodes.iter().map(|node| NODE_ROOM + extra(node));
        nodes.chain(self.tensors.iter().map(|x| TENSOR_ROOM + 64 * x.shape.len())).sum()
    }

    /// For each of a checked tree's storages, or `None` where no element lies in it.
    pub fn reaches(&self, storages: usize) -> Few<Option<Reach>> {
        let mut reaches: Few<Option<Reach>> = smallvec![None; storages];
        for tensor in &self.tensors {
            let Some(bytes) = tensor.reach().ok().filter(|bytes| !bytes.is_empty()) else {
                continue;
            };
            let (start, end) = (bytes.start as usize, bytes.end as usize);
            let all = reaches[tensor.storage as usize]
                .get_or_insert(Reach { bytes: start..end, widest: 1 });
            all.bytes = all.bytes.start.min(start)..all.bytes.end.max(end);
            all.widest = all.widest.max(tensor.dtype.size());
        }
        reaches
    }

    /// Checks the structure, the limits, and that each tensor lies within its storage.
    pub fn check(&self, storage_size: impl Fn(usize) -> Option<u64>) -> Result<(), String> {
        let mut walk = TreeCheck { nodes: self.nodes.iter(), leaves: 0, tensors: 0 };
        walk.item(0, false)?;
        if walk.leaves > MAX_LEAVES {
            return Err(format!("the tree has {} leaves, and the limit is 1,000,000", walk.leaves));
        }
        if self.tensors.iter().map(|t| t.shape.len()).sum::<usize>() > MAX_DIMENSIONS_IN_ALL {
            return Err("its tensors have more than 8,000,000 dimensions in all".into());
        }
        if walk.nodes.len() != 0 || walk.tensors != self.tensors.len() {
            return Err("the tree has parts that hang from nothing".into());
        }
        self.types.as_ref().map_or(Ok(()), |types| types.check(self.nodes.len()))?;
        self.tensors.iter().try_for_each(|tensor| {
            tensor.check(storage_size(tensor.storage as usize).ok_or("a tensor has no storage")?)
        })
    }
}
