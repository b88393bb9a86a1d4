//! Copies GPU memory that is known by a pointer, and may be another context's.
#![allow(unsafe_code)]

use super::PackedValue;
use crate::Result;
use crate::cuda::{Allocation, Place};
use crate::tensor::{Opened, Receiver, from_pointer};
use crate::wire::Layout;

/// A finished copy.
///
/// # Safety
/// The memory stays allocated until this returns, and after a signal until its stream has passed.
pub unsafe fn copy_of_pointer(
    address: usize,
    layout: Layout,
    receiver: &dyn Receiver,
) -> Result<Opened> {
    // SAFETY: the caller's promise.
    let source = unsafe { from_pointer(address, layout, None, receiver) }?;
    let stream = source.views[0].lease.streams()[0];
    let scope = stream.enter()?;
    Allocation::at(address)?.map_or(Ok(()), |found| found.finish_foreign_work(&scope))?;
    PackedValue::opened(source)?.unload(&[Place::Gpu(stream.gpu)], &|_| Ok(stream))
}
