//! The `meta` of a published value. It stays encoded until someone asks for it.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Tree, Types, codec};
use crate::Result;

/// Enough for the config of a model with 20,000 labels.
const MAX_SIZE: usize = 4 << 20;

/// A tree with no tensors and then its types, or nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EncodedMeta(Option<Arc<Box<[u8]>>>);

impl EncodedMeta {
    pub fn new(tree: &Tree) -> Result<Self> {
        let bytes = codec::encode(&(tree, &tree.types))?;
        let why = match (tree.tensors.len(), bytes.len()) {
            (0, ..=MAX_SIZE) => match tree.check(|_| None) {
                Ok(()) => return Ok(Self(Some(Arc::new(bytes.into())))),
                Err(why) => why,
            },
            (0, size) => format!("it takes {size} bytes, and the limit is 4 MiB"),
            _ => "it holds a tensor".into(),
        };
        bail!(InvalidArgument, "this meta cannot be published: {why}. Put that into the value.")
    }

    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    /// A checked tree.
    pub fn decode(&self) -> Result<Option<Tree>> {
        let Some(bytes) = &self.0 else { return Ok(None) };
        let tree =
            codec::decode::<(Tree, Types)>(bytes)?.map(|(tree, types)| Tree { types, ..tree });
        match tree.filter(|tree| tree.check(|_| None).is_ok()) {
            None => bail!(Protocol, "the meta of this value is garbled. Its publisher is faulty."),
            tree => Ok(tree),
        }
    }
}

impl Serialize for EncodedMeta {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(self.0.as_ref().map_or(&[], |bytes| bytes))
    }
}

impl<'de> Deserialize<'de> for EncodedMeta {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match codec::bytes(input)? {
            bytes if bytes.len() > MAX_SIZE => Err(de::Error::custom("too long")),
            bytes => Ok(Self((!bytes.is_empty()).then(|| Arc::new(bytes)))),
        }
    }
}

/// What an entry says of a published value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NameNotes {
    /// It is alone in its segments, in the canonical layout, and its owner never writes to it.
    pub is_snapshot: bool,
    pub meta: EncodedMeta,
}

impl NameNotes {
    pub fn is_default(&self) -> bool {
        !self.is_snapshot && self.meta.is_none()
    }
}
