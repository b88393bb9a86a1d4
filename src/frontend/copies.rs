//! Values whose bytes another library carries, such as MPI.

use super::call_streams::CallStreams;
use super::{Format, Target, ValueBuilder};
use crate::copy::{Access, DenseBuffer, PackedValue, Payload, Piece};
use crate::cuda::{Gpu, Place, Stream, Uuid};
use crate::os::room;
use crate::peer::Directory;
use crate::share::OpenOptions;
use crate::tensor::{LocalValue, Opened, Receiver, Storage};
use crate::wire::{Layout, TENSOR_ROOM, TokenOrName, Tree};
use crate::{Kind, Result, share};

/// Equal for the processes of one machine that can share memory of a GPU, or of the CPU.
pub type Neighbourhood = Option<(u32, Option<Uuid>)>;

fn neighbourhood(gpu: Option<&'static Gpu>) -> Neighbourhood {
    Some((Directory::get().ok()?.identity(), gpu.map(|gpu| gpu.uuid)))
}

/// A finished copy of one tensor, in memory of ours.
pub fn copy_of(layout: Layout, storage: Storage, to: Place) -> Result<Opened> {
    PackedValue::of(LocalValue::single(layout, storage))?
        .unload(&[to], &|gpu| Ok(Stream::callers_legacy(gpu)))
}

/// One tensor's bytes in row-major order, until they are given back.
pub struct LentBuffer(pub DenseBuffer, CallStreams);

impl LentBuffer {
    pub fn lend(tensor: ValueBuilder, access: Access) -> Result<Self> {
        let ValueBuilder { mut value, streams, .. } = tensor;
        let (layout, storage) = (value.tree.tensors.remove(0), value.storages.remove(0));
        let dense = streams.run(|pick| {
            let stream = storage.place.gpu().map(pick).transpose()?;
            DenseBuffer::lend(layout, storage, stream, access)
        });
        Ok(Self(dense?, streams))
    }

    pub fn give_back(self) -> Result<()> {
        self.1.run(|_| self.0.give_back())
    }
}

pub struct OutgoingCopy(pub PackedValue, CallStreams);

impl OutgoingCopy {
    pub fn new(ValueBuilder { value, streams, .. }: ValueBuilder) -> Result<Self> {
        Ok(Self(PackedValue::of(value)?, streams))
    }

    pub fn neighbourhood(&self) -> Neighbourhood {
        neighbourhood(self.0.gpu())
    }

    /// The description, and a finished copy of the bytes.
    pub fn stage(&self) -> Result<(Vec<u8>, Payload)> {
        Ok((self.0.description()?, self.1.run(|pick| self.0.payload(pick))?))
    }

    /// Waits for the streams that the value is ordered on.
    pub fn finish(&self) -> Result<()> {
        self.1.run(|pick| self.0.finish(pick))
    }
}

/// A receiver's wishes, and then the value that has come for it.
pub struct IncomingCopy<F> {
    pub target: Target<F>,
    /// `None` sends GPU memory to the current GPU, and leaves CPU memory there.
    pub device: Option<Place>,
    pub packed: Option<PackedValue>,
}

impl<F: Format> IncomingCopy<F> {
    fn gpu_place(&self) -> Result<Place> {
        self.device.map_or_else(|| self.target.current_gpu().map(Place::Gpu), Ok)
    }

    /// That of where it wants the value. `None` if it has no GPU for it.
    pub fn neighbourhood(&self, on_gpu: bool) -> Neighbourhood {
        let place = if on_gpu { Some(self.gpu_place().ok()?) } else { self.device };
        neighbourhood(place.and_then(Place::gpu))
    }

    /// Opens the token, or says that it cannot. After `false` the token is not spent.
    pub fn open(&mut self, source: &TokenOrName) -> Result<bool> {
        let options = OpenOptions { timeout: None, copy: Some(false), ..OpenOptions::DEFAULT };
        match share::open(source, options, &*self) {
            Ok(opened) => self.packed = Some(PackedValue::opened(opened)?),
            Err(error) if error.kind == Kind::Interrupted => return Err(error),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Returns the room for the payload that goes with a description.
    pub fn expect(&mut self, description: &[u8]) -> Result<Payload> {
        let (packed, payload) =
            PackedValue::announced(description, || self.gpu_place().ok()?.gpu())?;
        self.packed = Some(packed);
        Ok(payload)
    }

    /// The value that has come, and where each of its pieces goes.
    pub fn take(&mut self) -> Result<(PackedValue, Vec<Place>)> {
        let packed = self.packed.take().ok_or_else(|| error!(InvalidArgument, "nothing came"))?;
        room::ensure(packed.tree.room() + packed.pieces.len() * TENSOR_ROOM / 2)?;
        let from_gpu = packed.pieces.iter().any(|piece| piece.from_gpu);
        let gpu = from_gpu.then(|| self.gpu_place()).transpose().map_err(|why| {
            error!(Cuda, "this value was sent from a GPU: receive it with device=\"cpu\". {why}")
        })?;
        let place = |piece: &Piece| gpu.filter(|_| piece.from_gpu).or(self.device);
        let places: Vec<_> =
            packed.pieces.iter().map(|p| place(p).unwrap_or(Place::Host)).collect();
        self.target.accept(&packed.tree, &|x| places[x.storage as usize] != Place::Host)?;
        Ok((packed, places))
    }
}

/// A token is opened only to be copied from.
impl<F: Format> Receiver for IncomingCopy<F> {
    /// The framework has no say yet.
    fn accept(&self, _: &Tree, _: &dyn Fn(&Layout) -> bool) -> Result<()> {
        Ok(())
    }

    fn stream(&self, gpu: &'static Gpu) -> Result<Stream> {
        self.target.stream(self.user(gpu)?)
    }

    /// Only a rank whose GPU is no peer of the sender's makes a context there. One that wants the
    /// value on its CPU refuses, and is sent the bytes.
    fn user(&self, gpu: &'static Gpu) -> Result<&'static Gpu> {
        if gpu.has_context() {
            return Ok(gpu);
        }
        let own = self.gpu_place()?.gpu().map(|own| if own.trusts(gpu) { own } else { gpu });
        own.ok_or_else(|| error!(Unsupported, "this process does not use {gpu:?}"))
    }
}
