//! Plain frames: one tensor, alone in a slot. Those of one slot mostly differ in their fences and
//! labels alone. So each end does the rest ahead, off the way between the two: the writer in a
//! `FrameTemplate`, and the reader in a `CachedFrame`. The steps of the protocol are the same.

use crate::wire::{Body, Manifest};

/// A frame's encoded body up to its label, with no fence.
pub struct BodyPrefix {
    pub bytes: Vec<u8>,
    /// For a GPU, the one byte that says that there is no fence.
    pub fence_at: Option<usize>,
}

impl BodyPrefix {
    /// The manifest has one device at most, and no fence.
    pub fn of(manifest: &Manifest) -> Self {
        // The devices come first in a manifest, and the fence last in a device.
        let head = Body::Frame(&manifest.devices, ());
        let size = |_| postcard::to_slice(&head, &mut [0; 32]).expect("it has room").len();
        let fence_at = manifest.devices.first().map(size).map(|size| size - 1);
        Self { bytes: manifest.frame_before_label(), fence_at }
    }
}
