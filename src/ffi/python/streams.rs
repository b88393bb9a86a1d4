//! The `stream` argument.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::objects::{Object, Reference, adapters};
use crate::frontend::StreamChoice;

pub fn given(stream: &Object) -> PyResult<StreamChoice> {
    let (handle, ordinal, owner): (_, _, Option<Object>) =
        adapters(stream.py())?.call_method1("describe_stream", (stream,))?.extract()?;
    // SAFETY: the object keeps its stream. A bare handle is the caller's to keep.
    Ok(unsafe { StreamChoice::given(handle, ordinal, owner.map(|it| Reference::new(it) as _)) })
}
