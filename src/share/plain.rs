//! Plain frames: one tensor, alone in a slot. Those of one slot mostly differ in their fences and
//! labels alone. So each end does the rest ahead, off the way between the two.

use std::ops::Range;
use std::sync::Arc;

use super::view::Claim;
use super::{Opened, Receiver, View};
use crate::Result;
use crate::cuda::{Gpu, Place, Stream};
use crate::fence::Progress;
use crate::manifest::{
    Body, Device, Dims, EntryId, Fence, Few, Label, Layout, Manifest, Name, Node, SegmentId,
    SegmentRef, StorageRef, Tree,
};
use crate::memory::cache;
use crate::os::trace::step;
use crate::peer::{Awaited, Export, Hold, Kept, LARGEST_BODY, Lease, Owner, Tally, reaper};

/// A frame's encoded body up to its label, with no fence.
struct Start {
    bytes: Vec<u8>,
    /// For a GPU, the one byte that says that there is no fence.
    fence_at: Option<usize>,
}

impl Start {
    /// The manifest has one device at most, and no fence.
    fn of(manifest: &Manifest) -> Self {
        // The devices come first in a manifest, and the fence last in a device.
        let head = Body::Frame(&manifest.devices, ());
        let size = |_| postcard::to_slice(&head, &mut [0; 32]).expect("it has room").len();
        let fence_at = manifest.devices.first().map(size).map(|size| size - 1);
        Self { bytes: manifest.frame_before_label(), fence_at }
    }
}

/// The writer's entry for a lent slot, all but its fence and its label.
pub struct Prepared {
    export: Export,
    start: Start,
}

impl Prepared {
    /// `None` unless the frame will be plain.
    pub fn new(channel: &Arc<Name>, layout: &Layout, view: &View) -> Option<Box<Self>> {
        let Some((segment, Claim::Block(block))) = &view.backing else { return None };
        let (offset, size) = (block.offset as u64, view.range.len() as u64);
        layout.check(size).ok().filter(|()| size > 0)?;
        let (id, route, gpu) = (segment.id, segment.route.clone(), view.place.gpu());
        let device = gpu.map(|_| 0);
        let manifest = Manifest {
            devices: gpu.map(|gpu| Device { uuid: gpu.uuid, fence: None }).into_iter().collect(),
            segments: [SegmentRef { id, route, readonly: false }].into(),
            storages: [StorageRef { device, segment: Some(0), origin: None, offset, size }].into(),
            tree: Tree::of(layout.clone()),
            ..Manifest::default()
        };
        Owner::existing()?.prefetch_for_frame();
        let mut export = Export::of_frame(channel);
        export.memory.add_at(view.place, view.range.len());
        export.kept.blocks.push(Arc::clone(block));
        export.kept.segments.push(Arc::clone(segment));
        Some(Box::new(Self { export, start: Start::of(&manifest) }))
    }

    /// Opens the entry behind the work of a GPU slot's stream, unless it is too long for one.
    pub fn open(&mut self, label: &Label, stream: Option<Stream>) -> Result<Option<EntryId>> {
        let (owner, body) = (Owner::get()?, &mut self.start.bytes);
        label.append_to(body);
        if let Some((stream, at)) = stream.zip(self.start.fence_at)
            && let fence @ Some(_) = owner.signals.signal_unless_idle(stream)?
        {
            self.export.fences.extend(fence);
            let mut room = [0; 16];
            let encoded = postcard::to_slice(&fence, &mut room).expect("it has room");
            body.splice(at..=at, encoded.iter().copied());
            // The reaper fails the fence if its context faults.
            reaper::tidy_soon();
        }
        step("the core");
        let fits = body.len() <= LARGEST_BODY;
        let entry = fits.then(|| Ok(owner.insert(&mut self.export, body)?.entry)).transpose();
        step("store the entry");
        entry
    }
}

/// A plain frame that a reader has checked and opened before.
pub struct Known {
    /// Whatever starts so, its fence aside, has the same manifest.
    start: Start,
    tree: Tree,
    pub place: Place,
    segment: SegmentId,
    bytes: Range<u64>,
}

impl Known {
    /// `None` unless the frame is plain, and in its writer's own memory.
    pub fn new(manifest: &Manifest, hold: &Hold) -> Option<Self> {
        let Manifest { devices, origins, inherited, segments, storages, tree } = manifest;
        let ([segment], [storage]) = (&segments[..], &storages[..]) else { return None };
        let is_alone = origins.is_empty() && inherited.is_empty();
        let is_slot = segment.id.owner == hold.link.owner && !segment.readonly && storage.size > 0;
        if !(is_alone && is_slot && tree.nodes[..] == [Node::Tensor]) {
            return None;
        }
        let place = match (&devices[..], storage.device) {
            ([], None) => Place::Host,
            ([device], Some(_)) => Place::Gpu(Gpu::by_uuid(&device.uuid).ok()?),
            _ => return None,
        };
        let mut unfenced = manifest.clone();
        unfenced.devices.iter_mut().for_each(|device| device.fence = None);
        let (start, bytes) = (Start::of(&unfenced), storage.offset..storage.offset + storage.size);
        Some(Self { start, tree: unfenced.tree, place, segment: segment.id, bytes })
    }

    /// The fence and the bytes of the label, if the body is that of a frame like this one.
    #[inline]
    pub fn read<'a>(&self, body: &'a [u8]) -> Option<(Option<Fence>, &'a [u8])> {
        let Start { bytes, fence_at } = &self.start;
        let Some(at) = *fence_at else { return Some((None, body.strip_prefix(&bytes[..])?)) };
        let (fence, rest): (Option<Fence>, _) =
            postcard::take_from_bytes(body.strip_prefix(&bytes[..at])?).ok()?;
        fence.is_none_or(Fence::is_sound).then_some((fence, rest.strip_prefix(&bytes[at + 1..])?))
    }

    /// Opens it as `Opening` would. `None` leaves it to that: after an error, if its segment is no
    /// longer mapped, or if it is unfinished and only a `finished` one will do.
    #[inline]
    pub fn open(
        &self,
        (hold, fence): (Hold, Option<Fence>),
        finished: bool,
        tally: &Tally,
        receiver: &dyn Receiver,
    ) -> Option<Opened> {
        receiver.accept(&self.tree, &|_| self.place != Place::Host).ok()?;
        let segment = cache::get(self.segment, false).filter(|found| found.place == self.place)?;
        let range = segment.slice(self.bytes.start, self.bytes.end - self.bytes.start)?;
        if finished && fence.is_some_and(|f| hold.link.fences.progress(f) != Progress::Finished) {
            return None;
        }
        let fences = fence.map(|fence| Awaited::new(&hold.link, fence)).into_iter().collect();
        let hold = Arc::new(hold);
        let (holds, segments) = ([Arc::clone(&hold)].into(), [Arc::clone(&segment)].into());
        let mut lease = Lease::new(Kept { holds, segments, fences, ..Kept::default() });
        if let Some(gpu) = self.place.gpu() {
            order(&lease, receiver.stream(gpu).ok()?).ok()?;
        }
        lease.tally = Some(tally.clone());
        let backing = Some((segment, Claim::Hold(hold)));
        let views = Few::from([View::create(self.place, range, Arc::new(lease), backing)]);
        let layout = &self.tree.tensors[0];
        let (shape, strides) = (Dims::from_slice(&layout.shape), Dims::from_slice(&layout.strides));
        let layout = Layout { dtype: layout.dtype.clone(), shape, strides, ..*layout };
        Some(Opened {
            tree: Tree { nodes: [Node::Tensor].into(), tensors: [layout].into() },
            views,
        })
    }
}

fn order(lease: &Lease, stream: Stream) -> Result<()> {
    stream.refuse_capture()?;
    lease.use_on(stream);
    for awaited in &lease.kept.fences {
        if let Some(word) = awaited.word_to_await(stream.gpu)? {
            stream.wait_word(&stream.gpu.enter()?, word, awaited.fence.value)?;
        }
    }
    Ok(())
}
