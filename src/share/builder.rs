//! Turns a value into a manifest and a table entry.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::explain::explain;
use super::{Framing, ShareOptions};
use crate::Result;
use crate::copy::plan;
use crate::cuda::{Place, Stream};
use crate::lease::{Lease, reaper};
use crate::memory::{PoolBlock, Role, Segment, export_foreign};
use crate::os::trace::step;
use crate::os::{Deadline, debug};
use crate::owner::{Export, Owner};
use crate::protocol::MAX_BODY;
use crate::tensor::{Claim, LocalValue, Numbering, PickStream, Storage, View, allocate};
use crate::wire::{
    Body, EntryId, Few, GpuRef, MAX_MANIFEST, Manifest, PeerId, Route, SegmentId, SegmentRef,
    StorageRef, Token,
};

pub fn draft(
    LocalValue { tree, storages, .. }: LocalValue,
    options: ShareOptions,
    export: Export,
    framing: Option<Framing>,
    streams: PickStream,
) -> Result<Token> {
    tree.check(|index| storages.get(index).map(|storage| storage.range.len() as u64))
        .map_err(|why| error!(NotShareable, "this value cannot be shared: {why}"))?;

    let _tidy = reaper::tidy_guard()?;
    let mut draft = ManifestBuilder {
        owner: Owner::get()?,
        options,
        framing,
        manifest: Manifest { tree, ..Manifest::default() },
        export,
        streams: Few::new(),
        segments: Numbering::default(),
        origins: Numbering::default(),
        inherited: Numbering::default(),
    };
    let token = draft.finish(storages, streams);
    if token.is_err() && !draft.export.sources.is_empty() {
        // Copies from the sources into the blocks may be in flight.
        let lease = Lease::new(std::mem::take(&mut draft.export.kept));
        let _ = lease.keep_owner(0, || Box::new(std::mem::take(&mut draft.export.sources)));
        draft.streams.iter().for_each(|&stream| lease.use_on(stream));
    }
    token
}

struct ManifestBuilder<'a> {
    owner: &'static Owner,
    options: ShareOptions,
    framing: Option<Framing<'a>>,
    manifest: Manifest,
    export: Export,
    /// One for each of the manifest's devices, unless everything goes to the CPU.
    streams: Few<Stream>,
    segments: Numbering<(SegmentId, bool)>,
    origins: Numbering<EntryId>,
    inherited: Numbering<(PeerId, u32, u64)>,
}

impl ManifestBuilder<'_> {
    fn finish(&mut self, storages: Few<Storage>, streams: PickStream) -> Result<Token> {
        for storage in &storages {
            let device = self.device(storage.place, streams)?;
            let blank = StorageRef { device, segment: None, origin: None, offset: 0, size: 0 };
            self.manifest.storages.push(blank);
        }
        if self.framing.is_none() {
            self.owner.sweep_a_little();
        }
        let mut to_copy = Few::new();
        for (index, storage) in storages.into_iter().enumerate() {
            to_copy.extend(self.place(index, storage)?.map(|storage| (index, storage)));
        }
        let copied = to_copy.len();
        if copied > 0 {
            self.copy(to_copy)?;
        }
        if self.framing.is_none() {
            debug!("{}", explain(&self.manifest, copied, self.options.copy));
        }
        for (device, stream) in self.manifest.devices.iter_mut().zip(&self.streams) {
            device.fence = self.owner.fences.signal_unless_idle(*stream)?;
            self.export.fences.extend(device.fence);
        }
        for StorageRef { device, size, .. } in &self.manifest.storages {
            self.export.memory.add(device.map(|at| self.manifest.devices[at as usize].uuid), *size);
        }
        step("the core");
        let body = self.body()?;
        let token = self.owner.insert(&mut self.export, &body);
        step("store the entry");
        token
    }

    fn destination(&self, from: Place) -> Place {
        self.framing.as_ref().and_then(|framing| framing.destination).unwrap_or(from)
    }

    /// The stream that orders what comes from there, once `device` has picked it. A copy between
    /// GPUs runs on its source's, so that later work there does not overtake it.
    fn stream(&self, from: Place) -> Option<Stream> {
        let gpu = from.gpu().or(self.destination(from).gpu())?;
        self.streams.iter().copied().find(|stream| stream.gpu == gpu)
    }

    fn device(&mut self, from: Place, streams: PickStream) -> Result<Option<u32>> {
        let to = self.destination(from).gpu();
        let Some(gpu) = from.gpu().or(to) else { return Ok(None) };
        if let Some(index) = self.streams.iter().position(|stream| stream.gpu == gpu) {
            return Ok(to.map(|_| index as u32));
        }
        self.streams.push(streams(gpu)?);
        self.manifest.devices.extend(to.map(|gpu| GpuRef { uuid: gpu.uuid, fence: None }));
        Ok(to.map(|_| self.streams.len() as u32 - 1))
    }

    fn block(&self, place: Place, size: usize, stream: Option<Stream>) -> Result<Arc<PoolBlock>> {
        match &self.framing {
            Some(framing) => framing.slots.slot(place, size, stream),
            None => allocate(place, size),
        }
    }

    /// Describes a storage where it lies, or gives it back to be copied.
    fn place(&mut self, index: usize, mut storage: Storage) -> Result<Option<Storage>> {
        if storage.range.is_empty() {
            return Ok(None);
        }
        // The address of a tensor that was opened in its own process is also the original's.
        let distinct = |view: &Arc<View>| {
            view.backing.as_ref().is_some_and(|(segment, _)| segment.role != Role::Foreign)
        };
        if storage.view.as_ref().is_none_or(|view| view.backing.is_none()) {
            let views = View::covering(&storage.range).into_iter().filter(distinct);
            storage.view =
                views.max_by_key(|view| matches!(view.backing, Some((_, Claim::Block(_)))));
        }
        if let Some(view) = &storage.view {
            self.inherit_fences(view)?;
        }
        let backing = storage.view.as_ref().and_then(|view| view.backing.as_ref());
        let segment = match (self.options.copy, backing, storage.place) {
            (Some(true), _, _) | (None, None, Place::Host) => return Ok(Some(storage)),
            (_, Some((segment, claim)), _) => {
                self.manifest.storages[index].origin = self.claim(segment, claim)?;
                Arc::clone(segment)
            }
            (_, None, Place::Gpu(gpu)) => {
                self.export.keep_alives.extend(storage.keep_alives);
                export_foreign(gpu, &storage.range)?
            }
            (Some(false), None, Place::Host) => bail!(
                NotShareable,
                "this tensor is in ordinary CPU memory, which no other process can map, and \
                 copy=False forbids a copy. Allocate it with cudashare.empty(...), or leave `copy` \
                 out to copy it once."
            ),
        };
        let offset = storage.range.start - segment.range.start;
        self.locate(index, segment, offset, storage.range.len()).map(|()| None)
    }

    /// The value may have been opened on another stream than ours, which then has yet to wait.
    fn inherit_fences(&mut self, view: &View) -> Result<()> {
        for awaited in &view.lease.kept.fences {
            let (owner, fence) = (awaited.owner, awaited.fence);
            if !awaited.is_finished()? {
                self.inherited.number((owner, fence.word, fence.value), || {
                    self.manifest.inherited.push((owner, fence));
                    self.export.kept.fences.push(awaited.clone());
                    self.framing.iter().for_each(|framing| framing.slots.inherit(awaited));
                });
            }
        }
        let unfinished = !(self.manifest.inherited.is_empty() && view.lease.copies.is_empty());
        let Some(stream) = self.stream(view.place).filter(|_| unfinished) else { return Ok(()) };
        stream.refuse_capture().and_then(|()| view.lease.precede(stream))
    }

    /// Keeps a view's memory from being reused. Returns the number of its origin, if it has one.
    fn claim(&mut self, segment: &Segment, claim: &Claim) -> Result<Option<u32>> {
        match claim {
            Claim::Block(block) => self.export.kept.blocks.push(Arc::clone(block)),
            Claim::Hold(hold) if !hold.owner.is_dead() => {
                return Ok(Some(self.origins.number(hold.id, || {
                    self.export.kept.holds.push(Arc::clone(hold));
                    self.manifest.origins.push(hold.id);
                })));
            }
            _ if matches!(segment.route, Route::Ipc { .. }) => bail!(
                NotShareable,
                "this tensor is mapped from an IPC handle whose process has exited or does not use \
                 cudashare, so it cannot be passed on. Use share(x, copy=True)."
            ),
            _ => {}
        }
        Ok(None)
    }

    fn locate(
        &mut self,
        index: usize,
        segment: Arc<Segment>,
        offset: usize,
        size: usize,
    ) -> Result<()> {
        let readonly = self.options.readonly || segment.readonly;
        if readonly && matches!(segment.route, Route::Ipc { .. }) {
            bail!(
                NotShareable,
                "readonly=True cannot be enforced for this tensor: CUDA maps memory of PyTorch's \
                 default allocator only for writing. Add copy=True, or allocate it with \
                 cudashare.empty(...)."
            );
        }
        let number = self.segments.number((segment.id, readonly), || {
            let (id, route) = (segment.id, segment.route.clone());
            self.manifest.segments.push(SegmentRef { id, route, readonly });
            self.export.kept.segments.push(segment);
        });
        let storage = &mut self.manifest.storages[index];
        (storage.segment, storage.offset, storage.size) =
            (Some(number), offset as u64, size as u64);
        Ok(())
    }

    /// Copies what the tensors reach of these storages into one block for each place.
    #[inline(never)]
    fn copy(&mut self, storages: Few<(usize, Storage)>) -> Result<()> {
        self.streams.iter().try_for_each(|stream| stream.refuse_capture())?;
        let mut starts: Few<_> = self.manifest.storages.iter().map(|_| None).collect();
        for (index, storage) in storages {
            starts[index] = Some((storage.place, storage.range.start));
            let lent = self.framing.as_ref().is_some_and(|framing| framing.lent);
            let backing = storage.view.as_ref().and_then(|view| view.backing.as_ref());
            if let (true, Some((segment, _)), Some(stream)) =
                (lent, backing, self.stream(storage.place))
            {
                segment.pin(&stream.gpu.enter()?)?;
            }
            // A frame that is copied on keeps its memory, and no longer counts as held.
            let frame = backing.filter(|_| storage.view.iter().any(|v| v.lease.tally.is_some()));
            self.export.sources.push(match frame.cloned() {
                Some(backing) => Box::new(backing),
                None => Box::new(storage),
            });
        }
        for packing in plan(&mut self.manifest.tree, &starts, self.framing.is_some()) {
            let (from, size, stream) = (packing.from, packing.size, self.stream(packing.from));
            let block = self.block(self.destination(from), size, stream)?;
            self.export.kept.blocks.push(Arc::clone(&block));
            // SAFETY: the export keeps the blocks and the sources until the stream's fence passes.
            unsafe {
                match (&self.framing, from, stream) {
                    (Some(Framing { lent: false, slots, .. }), Place::Host, Some(stream)) => {
                        let staging = slots.staging(from, size, None)?;
                        self.export.sources.push(Box::new(Arc::clone(&staging)));
                        packing.upload(&staging, &block, stream)
                    }
                    _ => packing.run(&block, stream),
                }
            }?;
            for (index, range) in packing.storages {
                let segment = Arc::clone(&block.segment);
                self.locate(index, segment, block.offset + range.start, range.len())?;
            }
        }
        // CPU memory has no fence.
        if self.manifest.devices.is_empty() {
            for stream in &self.streams {
                stream.finish(&stream.gpu.enter()?, Deadline::FOREVER)?;
            }
            self.export.sources.clear();
        }
        Ok(())
    }

    /// The encoded manifest or, if an entry cannot hold it, a pointer to it.
    fn body(&mut self) -> Result<Vec<u8>> {
        let bytes = match &self.framing {
            Some(framing) => Body::Frame(&self.manifest, &framing.label).encode(),
            None => Body::Inline(&self.manifest).encode(),
        };
        let size = bytes.len();
        if size <= MAX_BODY {
            return Ok(bytes);
        }
        if size > MAX_MANIFEST {
            bail!(
                NotShareable,
                "describing this value takes {size} bytes, and the limit is 64 MiB. Put long \
                 strings and bytes into uint8 tensors."
            );
        }
        let block = self.block(Place::Host, size, None)?;
        // SAFETY: the block has at least `size` bytes, and no one else uses it.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), block.address() as *mut u8, size) };
        let (segment, offset) = (block.segment.id, block.offset as u64);
        self.export.kept.blocks.push(block);
        let checksum = crc32fast::hash(&bytes);
        Ok(Body::<&Manifest, _>::Spilled { segment, offset, size: size as u64, checksum }.encode())
    }
}
