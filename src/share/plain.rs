//! Plain frames: one tensor, alone in a CPU slot. They have no fence, and those of one slot mostly
//! differ in their labels alone. So each end does the rest ahead, off the way between the two.

use std::ops::Range;
use std::sync::Arc;

use super::view::Claim;
use super::{Opened, View};
use crate::Result;
use crate::cuda::Place;
use crate::manifest::{
    Dims, EntryId, Few, Label, Layout, Manifest, Name, Node, SegmentId, SegmentRef, StorageRef,
    Tree,
};
use crate::memory::cache;
use crate::peer::{Export, Hold, Kept, LARGEST_BODY, Lease, Owner, Tally};

/// The writer's entry for a lent slot, all but its label.
pub struct Prepared {
    export: Export,
    body: Vec<u8>,
}

impl Prepared {
    /// `None` unless the frame will be plain.
    pub fn new(channel: &Arc<Name>, layout: &Layout, view: &View) -> Option<Box<Self>> {
        let (Place::Host, Some((segment, Claim::Block(block)))) = (view.place, &view.backing)
        else {
            return None;
        };
        let (offset, size) = (block.offset as u64, view.range.len() as u64);
        layout.check(size).ok().filter(|()| size > 0)?;
        let (id, route) = (segment.id, segment.route.clone());
        let storage = StorageRef { device: None, segment: Some(0), origin: None, offset, size };
        let manifest = Manifest {
            segments: [SegmentRef { id, route, readonly: false }].into(),
            storages: [storage].into(),
            tree: Tree::of(layout.clone()),
            ..Manifest::default()
        };
        Owner::existing()?.prefetch_for_frame();
        let mut export = Export::of_frame(channel);
        export.memory.add(None, size);
        export.kept.blocks.push(Arc::clone(block));
        export.kept.segments.push(Arc::clone(segment));
        Some(Box::new(Self { export, body: manifest.frame_before_label() }))
    }

    /// Opens the entry, unless the label makes it too long for one.
    pub fn open(&mut self, label: &Label) -> Result<Option<EntryId>> {
        label.append_to(&mut self.body);
        let fits = self.body.len() <= LARGEST_BODY;
        fits.then(|| Ok(Owner::get()?.insert(&mut self.export, &self.body)?.entry)).transpose()
    }
}

/// A plain frame that a reader has checked and opened before.
pub struct Known {
    /// What its body starts with. Whatever starts so has the same manifest.
    start: Vec<u8>,
    tree: Tree,
    segment: SegmentId,
    bytes: Range<u64>,
}

impl Known {
    /// `None` unless the frame is plain, and in its writer's own memory.
    pub fn new(manifest: &Manifest, hold: &Hold) -> Option<Self> {
        let Manifest { devices, origins, inherited, segments, storages, tree } = manifest;
        let ([segment], [storage]) = (&segments[..], &storages[..]) else { return None };
        let is_alone = devices.is_empty() && origins.is_empty() && inherited.is_empty();
        let is_slot = segment.id.owner == hold.link.owner && !segment.readonly && storage.size > 0;
        (is_alone && is_slot && tree.nodes[..] == [Node::Tensor]).then(|| Self {
            start: manifest.frame_before_label(),
            tree: tree.clone(),
            segment: segment.id,
            bytes: storage.offset..storage.offset + storage.size,
        })
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// The bytes of the label, if the body is that of a frame like this one.
    pub fn label_in<'a>(&self, body: &'a [u8]) -> Option<&'a [u8]> {
        body.strip_prefix(&self.start[..])
    }

    /// `None` if its segment is no longer mapped.
    #[inline]
    pub fn open(&self, hold: Hold, tally: &Tally) -> Option<Opened> {
        let segment = cache::get(self.segment, false).filter(|found| found.place == Place::Host)?;
        let range = segment.slice(self.bytes.start, self.bytes.end - self.bytes.start)?;
        let hold = Arc::new(hold);
        let (holds, segments) = ([Arc::clone(&hold)].into(), [Arc::clone(&segment)].into());
        let mut lease = Lease::new(Kept { holds, segments, ..Kept::default() });
        lease.tally = Some(tally.clone());
        let backing = Some((segment, Claim::Hold(hold)));
        let views = Few::from([View::create(Place::Host, range, Arc::new(lease), backing)]);
        let layout = &self.tree.tensors[0];
        let (shape, strides) = (Dims::from_slice(&layout.shape), Dims::from_slice(&layout.strides));
        let layout = Layout { dtype: layout.dtype.clone(), shape, strides, ..*layout };
        Some(Opened {
            tree: Tree { nodes: [Node::Tensor].into(), tensors: [layout].into() },
            views,
        })
    }
}
