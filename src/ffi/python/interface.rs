//! `__cuda_array_interface__`, from the other side: memory that is known by a pointer alone.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::objects::{Object, Reference, layout};
use crate::cuda::{Place, Stream};
use crate::tensor::{Storage, locate};
use crate::wire::Layout;

/// `_frameworks.adapters.Interface`.
#[derive(FromPyObject)]
pub struct Interface<'py> {
    pointer: usize,
    readonly: bool,
    dtype: Object<'py>,
    shape: Object<'py>,
    strides: Option<Object<'py>>,
    /// The producer's, if it may have unfinished work on the memory.
    stream: Option<usize>,
}

impl Interface<'_> {
    /// Describes `x`, and orders its producer's work before `stream(place)`.
    pub fn import(
        self,
        x: &Object,
        stream: impl FnOnce(Place) -> PyResult<Option<Stream>>,
    ) -> PyResult<(Layout, Storage)> {
        let mut layout = layout(&self.shape, &self.dtype, self.strides.as_ref())?;
        let (gpu, range) = x.py().detach(|| locate(self.pointer, &mut layout))?;
        if let (Some(ours), Some(theirs)) = (stream(Place::Gpu(gpu))?, self.stream) {
            // SAFETY: by the protocol, the stream lives as long as `x`.
            x.py().detach(|| ours.follow(unsafe { Stream::new(gpu, theirs) }))?;
        }
        // SAFETY: the range is checked and, by the protocol, allocated as long as `x` lives.
        let storage = unsafe { Storage::new(Place::Gpu(gpu), range, Reference::new(x.clone())) };
        Ok((layout, storage.readonly(self.readonly)))
    }
}
