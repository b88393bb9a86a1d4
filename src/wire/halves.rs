//! An inline body in two halves: what differs between the snapshots of a name, and what does not.
//!
//! The second half has all that grows with the number of tensors. So a publisher encodes it once,
//! and a follower that has checked it once only compares its bytes.

use serde::{Deserialize, Serialize};

use super::{
    Body, EntryId, Fence, Few, GpuRef, MAX_LEAVES, Manifest, Notes, PeerId, SegmentRef, StorageRef,
    Tree, at_most, codec,
};
use crate::Result;

/// The fields of a [`Manifest`] before its storages.
#[derive(Serialize, Deserialize)]
pub struct ManifestHead {
    #[serde(deserialize_with = "at_most::<_, _, 256>")]
    pub devices: Few<GpuRef>,
    #[serde(deserialize_with = "at_most::<_, _, 0>")]
    origins: Few<EntryId>,
    #[serde(deserialize_with = "at_most::<_, _, MAX_LEAVES>")]
    pub inherited: Few<(PeerId, Fence)>,
    #[serde(deserialize_with = "at_most::<_, _, MAX_LEAVES>")]
    pub segments: Few<SegmentRef>,
}

impl ManifestHead {
    /// The manifest has no origins.
    pub fn of(manifest: &Manifest) -> Self {
        let Manifest { devices, inherited, segments, .. } = manifest;
        let (devices, inherited, segments) = (devices.clone(), inherited.clone(), segments.clone());
        Self { devices, origins: Few::new(), inherited, segments }
    }

    /// Whether storages that were checked against the other mean the same with this one.
    fn stands_for(&self, checked: &Self) -> bool {
        let kind = |segment: &SegmentRef| (segment.route.kind(), segment.readonly);
        let own = self.devices.iter().filter_map(|device| device.fence);
        own.chain(self.inherited.iter().map(|&(_, fence)| fence)).all(Fence::is_sound)
            && self.devices.iter().map(|it| it.uuid).eq(checked.devices.iter().map(|it| it.uuid))
            && self.segments.iter().map(kind).eq(checked.segments.iter().map(kind))
    }
}

/// A manifest's storages and tree, encoded.
pub struct Contents(Vec<u8>);

impl Contents {
    pub fn new(storages: &[StorageRef], tree: &Tree) -> Result<Self> {
        codec::encode(&(storages, tree)).map(Self)
    }

    /// The encoding of `Body::Inline`.
    pub fn body(&self, head: &ManifestHead) -> Result<Vec<u8>> {
        let mut body = codec::encode(&Body::<_, ()>::Inline(head))?;
        crate::os::room::ensure(self.0.len())?;
        body.extend(&self.0);
        Ok(body)
    }

    /// The rest of a peer's body, if it has these contents, which were `checked` with that head.
    pub fn recognise(&self, checked: &ManifestHead, body: &[u8]) -> Option<(ManifestHead, Notes)> {
        let (Body::<ManifestHead, ()>::Inline(head), rest) =
            postcard::take_from_bytes(body).ok()?
        else {
            return None;
        };
        let notes = codec::decode(rest.strip_prefix(&self.0[..])?).ok()??;
        head.stands_for(checked).then_some((head, notes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Dtype, Layout, Route, SegmentId};

    fn manifest(size: u64, route: Route) -> Manifest {
        let id = SegmentId { owner: PeerId([7; 16]), serial: size };
        let storage = StorageRef { device: None, segment: Some(0), origin: None, offset: 0, size };
        Manifest {
            segments: [SegmentRef { id, route, readonly: false }].into(),
            storages: [storage].into(),
            tree: Tree::of(Layout::new(Dtype::BYTE, &[3], None)),
            ..Manifest::default()
        }
    }

    #[test]
    fn the_halves_make_a_body_and_only_the_same_contents_are_recognised() {
        let known = manifest(3, Route::Host);
        let (head, contents) =
            (ManifestHead::of(&known), Contents::new(&known.storages, &known.tree).unwrap());
        assert_eq!(contents.body(&head).unwrap(), Body::Inline(&known).encode());
        let is_recognised = |other: Manifest| {
            let notes = codec::encode(&Notes::default()).unwrap();
            contents.recognise(&head, &[Body::Inline(&other).encode(), notes].concat()).is_some()
        };
        assert!(is_recognised(known.clone()));
        assert!(
            !is_recognised(manifest(2, Route::Host)) && !is_recognised(manifest(3, Route::Vmm))
        );
    }
}
