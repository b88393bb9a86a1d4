//! The owner's side of a copy on request, for a reader who cannot map the memory.
//!
//! Each such reader has a connection for it, and that has a thread, so a stopped reader holds up no
//! other. The thread never waits for the GPU: the copy is an entry like any other, with a fence. It
//! frees only its own entries, since another's storage may need the GIL. Only before it reports
//! that memory has run out does it empty the caches that take the GIL.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::mapping::slice;
use super::streams::RentedStream;
use super::{Description, ManifestBuilder, Placement};
use crate::cuda::{Gpu, Place, Stream};
use crate::lease::{OwnerConnection, PeerFence};
use crate::memory::{PoolBlock, Segment};
use crate::os::{Deadline, PerProcess, Socket, debug, exit, thread};
use crate::owner::{Export, Owner};
use crate::peer::{COPIERS, reply};
use crate::protocol::{MAX_BODY, Progress};
use crate::tensor::{BlockRequest, LocalValue, Storage, allocate};
use crate::wire::{CopyRequest, EntryId, Fence, Manifest, Node, Reply, Request, message};
use crate::{Error, Kind, Result};

/// The thread then hangs up, and the reader connects again when it needs to.
const IDLE: Duration = Duration::from_secs(2);
const VISITS_FOR_MEMORY: usize = 256;

/// From now on, this process answers requests for copies.
#[inline]
pub fn offer_copies() {
    static OFFERED: PerProcess<()> = PerProcess::new();
    OFFERED.get_or(|| COPIERS.add(start));
}

/// If no thread can be had, the reader sees the hang-up and asks again.
fn start(socket: Socket, number: u32, request: CopyRequest) {
    let Some(owner) = Owner::existing() else { return };
    let serve = move || Copier { owner, socket, made: VecDeque::new() }.serve(number, request);
    let _ = thread::spawn("cudashare-copy", serve);
}

/// A process that has waited for its own GPU work knows nothing of the copies behind it.
fn finish_copies() {
    let is_done = || Ok(Owner::existing().filter(|owner| !owner.is_copying()));
    let _ = exit::last_chance().until(is_done);
}

struct Copier {
    owner: &'static Owner,
    socket: Socket,
    /// Its entries that may be live, the oldest first.
    made: VecDeque<EntryId>,
}

impl Drop for Copier {
    /// The reader has given up on any that it has not opened.
    fn drop(&mut self) {
        self.made.iter().for_each(|&copy| self.owner.revoke(copy));
    }
}

impl Copier {
    fn serve(mut self, mut number: u32, mut request: CopyRequest) {
        static FLUSHED: PerProcess<()> = PerProcess::new();
        FLUSHED.get_or(|| exit::flush_at_exit(finish_copies));
        while let Some(copied) = exit::PROCESS.pass(|| self.copy(&request)) {
            let answer = copied.map_or_else(refusal, |entry| Reply::Copied { entry });
            reply(&self.socket, number, &answer, &[]);
            self.socket.wait(IDLE);
            match self.socket.receive().map(|next| message::decode(&next.bytes)) {
                Ok((next, Some(Request::Copy(asked)))) => (number, request) = (next, asked),
                _ => return,
            }
        }
    }

    fn copy(&mut self, request: &CopyRequest) -> Result<EntryId> {
        // As many are forgotten as are made.
        self.recycle(2);
        let mut buffer = [0; MAX_BODY];
        let original = self.owner.begin_copy(request.entry)?;
        let spilled = |_| Err(error!(Protocol, "its description is gone"));
        let Description { manifest, notes, .. } =
            Description::read(original.body(&mut buffer)?, &spilled)?;
        let device = manifest.devices.get(request.device as usize);
        let Some(device) = device.filter(|_| !notes.forbids_copies) else {
            bail!(Protocol, "it allows no such copy");
        };
        let from = Gpu::by_uuid(&device.uuid)?;
        let to = request.gpus.iter().find_map(|uuid| Gpu::by_uuid(uuid).ok());
        let to = to.map_or(Place::Host, Place::Gpu);
        let value = gather(&manifest, request, &original.segments, from)?;
        debug!("copies {} storages from {from:?} to {to} for a reader", value.storages.len());

        let (rented, mut export) = (RentedStream::take(from)?, Export::of_copy());
        let stream = rented.0;
        device.fence.map_or(Ok(()), |fence| self.follow_own(fence, stream))?;
        for &(peer, fence) in request.after.iter().filter(|(_, fence)| fence.is_sound()) {
            let awaited = PeerFence::new(&OwnerConnection::to(peer, Deadline::NOW)?, fence);
            awaited.precede(stream, Deadline::FOREVER)?;
            export.kept.fences.push(awaited);
        }
        let mut builder =
            ManifestBuilder::new(value, Placement::on_request(to), export, &|_| Ok(stream))?;
        let blocks = builder.requests().map(|block| self.find(block)).collect::<Result<_>>()?;
        let spill = builder.fill(blocks, None).and_then(|spill| {
            let copy = builder.open(spill.map(|block| self.find(block)).transpose()?)?;
            Ok(copy.entry)
        });
        // With no entry, nothing else would keep the original for what has been enqueued.
        let finish =
            |_: &Error| _ = stream.enter().and_then(|it| stream.finish(&it, Deadline::FOREVER));
        let copy = spill.inspect_err(finish)?;
        original.copied(copy, request.stands_in);
        self.made.push_back(copy);
        Ok(copy)
    }

    fn follow_own(&self, fence: Fence, stream: Stream) -> Result<()> {
        let page = &self.owner.fences.page;
        match page.progress(fence) {
            Progress::Finished => Ok(()),
            Progress::Pending => {
                page.precede(stream, (fence, page.locate(stream.gpu, fence)?), Deadline::FOREVER)
            }
            Progress::Failed => bail!(Cuda, "its GPU work on this value has faulted."),
        }
    }

    /// Frees those of its next entries that their readers are done with.
    fn recycle(&mut self, visits: usize) {
        for _ in 0..visits.min(self.made.len()) {
            let live = self.made.pop_front().filter(|&copy| !self.owner.release(copy));
            self.made.extend(live);
        }
    }

    fn find(&mut self, BlockRequest { place, size, .. }: BlockRequest) -> Result<Arc<PoolBlock>> {
        let recycled = || {
            self.recycle(VISITS_FOR_MEMORY);
            PoolBlock::reuse(place, size)
        };
        let found = PoolBlock::reuse(place, size).or_else(recycled);
        let found = found.map_or_else(|| PoolBlock::create(place, size, 1), Ok).map(Arc::new);
        found
            .or_else(|error| exit::INTERPRETER.pass(|| allocate(place, size)).unwrap_or(Err(error)))
    }
}

fn refusal(error: Error) -> Reply {
    Reply::NotCopied { by_driver: error.kind == Kind::Cuda, why: error.message }
}

/// The tensors that are asked for, as a list. `segments` are the manifest's.
fn gather(
    manifest: &Manifest,
    request: &CopyRequest,
    segments: &[Arc<Segment>],
    gpu: &'static Gpu,
) -> Result<LocalValue> {
    let (tensors, mut value) = (request.tensors(manifest), LocalValue::default());
    value.tree.nodes.push(Node::List(tensors.len() as u32));
    for layout in tensors.into_iter().map(|at| manifest.tree.tensors[at].clone()) {
        let storage = &manifest.storages[layout.storage as usize];
        let segment = storage.segment.and_then(|at| segments.get(at as usize));
        let segment = segment.ok_or_else(crate::protocol::damaged)?;
        let range = slice(segment, Place::Gpu(gpu), storage.offset, storage.size)?;
        // SAFETY: the original entry keeps its memory until the copy's fence has passed.
        value.push_tensor(layout, unsafe { Storage::new(Place::Gpu(gpu), range, Box::new(())) });
    }
    Ok(value)
}
