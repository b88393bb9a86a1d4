//! Trees, between a binding's objects and the flat list that crosses the boundary.

use super::call_streams::CallStreams;
use super::{StreamChoice, TorchRuntime};
use crate::Result;
use crate::os::room::{self, Meter};
use crate::share::{self, ShareOptions};
use crate::tensor::{LocalValue, Storage, refusal};
use crate::wire::{
    Dtype, Layout, MAX_DEPTH, MAX_MANIFEST, MAX_NODES, NODE_ROOM, Name, Node, TENSOR_ROOM, Tree,
};

/// Takes a value's parts in pre-order. It stops a cycle or a huge tree early, and the core then
/// checks the exact limits.
pub struct ValueBuilder {
    pub(super) value: LocalValue,
    pub streams: CallStreams,
    level: usize,
    /// The bytes in scalars so far.
    text: usize,
    meter: Meter,
}

impl ValueBuilder {
    /// `torch` is given where tensors with no stream of their own may be on torch's.
    pub fn new(chosen: Option<StreamChoice>, torch: Option<&'static dyn TorchRuntime>) -> Self {
        let (value, streams) = (LocalValue::default(), CallStreams::new(chosen, torch));
        Self { value, streams, level: 0, text: 0, meter: Meter::default() }
    }

    /// For one more node, for which the binding has allocated that many bytes.
    fn check_room(&mut self, bytes: usize) -> Result<()> {
        let Tree { nodes, tensors } = &self.value.tree;
        if nodes.len() == MAX_NODES {
            return Err(refusal("a tree of more than 1,000,000 leaves"));
        }
        let growth = nodes.len() * 2 * size_of::<Node>() + tensors.len() * TENSOR_ROOM;
        self.meter.count(NODE_ROOM + bytes, growth)
    }

    fn check_text(&self, more: usize) -> Result<()> {
        if self.text + more > MAX_MANIFEST {
            return Err(refusal("a tree with more than 64 MiB of str and bytes"));
        }
        Ok(())
    }

    /// `stream` is the one that its framework has it ready on.
    pub fn tensor(
        &mut self,
        layout: Layout,
        storage: Storage,
        stream: Option<&StreamChoice>,
    ) -> Result<()> {
        self.check_room(TENSOR_ROOM + 16 * layout.shape.len())?;
        self.streams.add(storage.place, stream)?;
        self.value.push_tensor(layout, storage);
        Ok(())
    }

    pub fn scalar(&mut self, node: Node) -> Result<()> {
        let size = match &node {
            Node::Str(text) => text.len(),
            Node::Bytes(bytes) | Node::BigInt(bytes) => bytes.len(),
            _ => 0,
        };
        self.check_text(size)?;
        self.text += size;
        self.check_room(size).map(|()| self.value.tree.nodes.push(node))
    }

    /// A scalar with a copy of the bytes.
    pub fn bytes(&mut self, kind: fn(Box<[u8]>) -> Node, bytes: &[u8]) -> Result<()> {
        self.check_text(bytes.len())?;
        self.scalar(kind(room::copy(bytes)?.into()))
    }

    /// A str with a copy of the text, which must be UTF-8.
    pub fn text(&mut self, text: &[u8]) -> Result<()> {
        self.check_text(text.len())?;
        let text = String::from_utf8(room::copy(text)?);
        self.scalar(Node::Str(text.map_err(|_| refusal("a str that is not UTF-8"))?.into()))
    }

    /// A container, whose items follow until `end`. A dict's are its keys and values in turn.
    pub fn begin(&mut self, kind: fn(u32) -> Node, count: usize) -> Result<()> {
        if self.level == MAX_DEPTH {
            return Err(refusal("a tree that contains itself, or is more than 32 levels deep,"));
        }
        self.level += 1;
        // The binding may have listed its items.
        self.check_room(count.min(MAX_NODES) * NODE_ROOM)?;
        self.scalar(kind(count.try_into().unwrap_or(u32::MAX)))
    }

    pub fn end(&mut self) {
        self.level -= 1;
    }

    /// Makes each tensor the bytes of its whole storage, so that a copy has them all.
    pub fn widen(&mut self) {
        for tensor in &mut self.value.tree.tensors {
            let (storage, size) =
                (tensor.storage, self.value.storages[tensor.storage as usize].range.len());
            *tensor = Layout { storage, ..Layout::new(Dtype::BYTE, &[size as i64], None) };
        }
    }

    pub fn into_meta(self) -> Box<Tree> {
        Box::new(self.value.tree)
    }

    pub fn share(self, options: ShareOptions) -> Result<String> {
        Ok(self.streams.run(|pick| share::share(None, self.value, options, pick))?.text())
    }

    pub fn publish(self, name: &Name, options: ShareOptions) -> Result<u64> {
        self.streams.run(|pick| share::publish(name, self.value, options, pick))
    }
}

/// Builds a checked tree from its leaves up. `other` gets each node but a tensor's, with its items.
pub fn rebuild<T, E>(
    Tree { nodes, tensors }: Tree,
    mut tensor: impl FnMut(Layout) -> Result<T, E>,
    other: impl Fn(Node, Vec<T>) -> Result<T, E>,
) -> Result<T, E> {
    let mut layouts = tensors.into_iter();
    item(&mut nodes.into_iter(), &mut || tensor(layouts.next().expect("it is checked")), &other)
}

fn item<T, E>(
    nodes: &mut impl Iterator<Item = Node>,
    tensor: &mut impl FnMut() -> Result<T, E>,
    other: &impl Fn(Node, Vec<T>) -> Result<T, E>,
) -> Result<T, E> {
    let (count, node) = match nodes.next().expect("it is checked") {
        Node::Tensor => return tensor(),
        node @ (Node::List(count) | Node::Tuple(count)) => (count, node),
        node @ Node::Dict(count) => (2 * count, node),
        node => (0, node),
    };
    let mut items = Vec::with_capacity(count as usize);
    for _ in 0..count {
        items.push(item(nodes, tensor, other)?);
    }
    other(node, items)
}
