//! Values as the core takes and gives them.

use super::tensor::TensorMemory;
use super::{Stream, Tensor, Value};
use crate::Result;
use crate::cuda::{self, Gpu, Place};
use crate::tensor::{self, Opened, PickStream};
use crate::wire::{Few, Layout, MAX_DEPTH, Meta, Node, Tree};

/// What can be shared or sent: a [`Tensor`], a [`Value`] or, with that feature, a `tch::Tensor`.
pub trait Shareable {
    #[doc(hidden)]
    fn pack(&self, packer: &mut Packer) -> Result<()>;
}

#[derive(Default)]
pub struct Packer {
    value: tensor::LocalValue,
    /// The distinct streams of its tensors.
    streams: Few<(Place, Stream)>,
    level: usize,
}

impl Shareable for Tensor {
    fn pack(&self, packer: &mut Packer) -> Result<()> {
        let place = self.extent().0;
        let known = |(at, stream): &(Place, Stream)| *at == place && stream.is_same(&self.stream);
        if !packer.streams.iter().any(known) {
            packer.streams.push((place, self.stream.clone()));
        }
        packer.value.push_tensor(self.layout.clone(), self.storage()?);
        Ok(())
    }
}

impl Shareable for Value {
    fn pack(&self, packer: &mut Packer) -> Result<()> {
        let count = |count: usize| count.try_into().unwrap_or(u32::MAX);
        packer.value.tree.nodes.push(match self {
            Self::Tensor(tensor) => return tensor.pack(packer),
            Self::None => Node::None,
            Self::Bool(flag) => Node::Bool(*flag),
            Self::Int(number) => Node::Int(*number),
            Self::BigInt(bytes) => Node::BigInt(bytes[..].into()),
            Self::Float(number) => Node::Float(*number),
            Self::Str(text) => Node::Str(text[..].into()),
            Self::Bytes(bytes) => Node::Bytes(bytes[..].into()),
            Self::List(items) => Node::List(count(items.len())),
            Self::Tuple(items) => Node::Tuple(count(items.len())),
            Self::Dict(entries) => Node::Dict(count(entries.len())),
        });
        match self {
            Self::List(items) | Self::Tuple(items) => packer.descend(items.iter()),
            Self::Dict(entries) => packer.descend(entries.iter().flat_map(|(k, v)| [k, v])),
            _ => Ok(()),
        }
    }
}

impl Packer {
    fn descend<'a>(&mut self, mut items: impl Iterator<Item = &'a Value>) -> Result<()> {
        // The core refuses a tree that is too deep, from what there is of it.
        if self.level < MAX_DEPTH {
            self.level += 1;
            items.try_for_each(|item| item.pack(self))?;
            self.level -= 1;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn meta(meta: &Value) -> Result<Meta> {
        if matches!(meta, Value::None) {
            return Ok(None);
        }
        let mut packer = Self::default();
        meta.pack(&mut packer).map(|()| Some(Box::new(packer.value.tree)))
    }

    /// Gives a value to the core, on the `chosen` stream or else on those of its tensors.
    pub(super) fn hand_over<T>(
        value: &(impl Shareable + ?Sized),
        chosen: Option<&Stream>,
        call: impl FnOnce(tensor::LocalValue, PickStream) -> Result<T>,
    ) -> Result<T> {
        let mut packer = Self::default();
        value.pack(&mut packer)?;
        let Self { value, streams, .. } = packer;
        if let Some(stream) = chosen {
            return stream.outlast(call(value, &|gpu| stream.pick(gpu)));
        }
        // CPU memory that goes to a GPU takes the stream of its tensor, if no other is there.
        let main = |gpu: &'static Gpu| {
            let at = |place| streams.iter().find(|(at, _)| *at == place);
            let found = at(Place::Gpu(gpu)).or_else(|| at(Place::Host));
            found.map_or(Ok(cuda::Stream::legacy(gpu)), |(_, stream)| stream.pick(gpu))
        };
        // Where one GPU has several streams, the call comes between the others' earlier and later work.
        let join = |order: fn(cuda::Stream, cuda::Stream) -> Result<()>| {
            let mut others = streams.iter().skip(1).filter_map(|(at, s)| Some((at.gpu()?, s)));
            others.try_for_each(|(gpu, stream)| order(main(gpu)?, stream.pick(gpu)?))
        };
        join(|main, other| main.follow(other))?;
        let result = call(value, &main);
        let result = streams.iter().fold(result, |result, (_, stream)| stream.outlast(result))?;
        join(|main, other| other.follow(main)).map(|()| result)
    }
}

/// A value that was opened on that stream.
#[inline]
pub(super) fn unpack(opened: &mut Opened, stream: &Stream) -> Result<Value> {
    stream.keep_for(opened)?;
    if matches!(opened.tree.nodes[..], [Node::Tensor]) && opened.views.len() == 1 {
        return Ok(Value::Tensor(Tensor::take_only(opened, stream)));
    }
    let Opened { tree: Tree { nodes, tensors }, views } = opened;
    let tensor = |layout: Layout| {
        let memory = TensorMemory::View(views[layout.storage as usize].clone());
        Tensor { layout, memory, stream: stream.clone() }
    };
    Ok(item(&mut nodes.drain(..), &mut tensors.drain(..).map(tensor)))
}

#[inline]
pub(super) fn unpack_meta(meta: Meta) -> Value {
    meta.map_or(Value::None, |meta| item(&mut meta.nodes.into_iter(), &mut std::iter::empty()))
}

fn item(
    nodes: &mut impl Iterator<Item = Node>,
    tensors: &mut impl Iterator<Item = Tensor>,
) -> Value {
    let node = nodes.next().expect("the tree is checked");
    let mut next = || item(nodes, tensors);
    match node {
        Node::Tensor => Value::Tensor(tensors.next().expect("the tree is checked")),
        Node::None => Value::None,
        Node::Bool(flag) => Value::Bool(flag),
        Node::Int(number) => Value::Int(number),
        Node::BigInt(bytes) => Value::BigInt(bytes.into()),
        Node::Float(number) => Value::Float(number),
        Node::Str(text) => Value::Str(text.into()),
        Node::Bytes(bytes) => Value::Bytes(bytes.into()),
        Node::List(count) => Value::List((0..count).map(|_| next()).collect()),
        Node::Tuple(count) => Value::Tuple((0..count).map(|_| next()).collect()),
        Node::Dict(count) => Value::Dict((0..count).map(|_| (next(), next())).collect()),
    }
}
