//! Python's objects as plain values, and references that any thread may drop.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::os::{daemon, exit};
use crate::wire::{Dtype, Layout};

pub type Object<'py> = Bound<'py, PyAny>;

/// The Python half of the binding.
pub fn adapters(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    daemon::protect();
    py.import("cudashare._frameworks.adapters")
}

/// Reads a token or a name from `str` or `bytes`.
pub fn parse<T>(text: &Object, parse: fn(&[u8]) -> crate::Result<T>) -> PyResult<T> {
    daemon::protect();
    let bytes = match (text.cast::<PyString>(), text.cast::<PyBytes>()) {
        // A lone surrogate gets the answer that any other bytes that are not UTF-8 get.
        (Ok(text), _) => text.encode_utf8().unwrap_or_else(|_| PyBytes::new(text.py(), &[0x80])),
        (_, Ok(bytes)) => bytes.clone(),
        _ => adapters(text.py())?.call_method1("as_bytes", (text,))?.cast_into()?,
    };
    Ok(parse(bytes.as_bytes())?)
}

/// A Python object that is released at once, on whichever thread drops it.
pub struct Reference(Option<Py<PyAny>>);

impl Reference {
    pub fn new(object: Object) -> Box<Self> {
        Box::new(Self(Some(object.unbind())))
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        daemon::protect();
        // Asking a finalized interpreter for the GIL crashes.
        exit::INTERPRETER.pass(|| Python::try_attach(|_| drop(self.0.take())));
    }
}

pub fn layout(shape: &Object, dtype: &Object, strides: Option<&Object>) -> PyResult<Layout> {
    let adapters = adapters(shape.py())?;
    let integers = |list| adapters.call_method1("integers", (list,))?.extract::<Vec<i64>>();
    let name: String = adapters.call_method1("dtype_name", (dtype,))?.extract()?;
    let dtype = Dtype::from_name(&name)
        .ok_or_else(|| error!(Unsupported, "{name:?} is not a dtype that cudashare can carry"))?;
    Ok(Layout::new(dtype, &integers(shape)?, strides.map(integers).transpose()?.as_deref()))
}
