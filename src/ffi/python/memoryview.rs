//! A `memoryview` over any address, with any format, that keeps its memory allocated.
//!
//! PyO3 offers the buffer protocol under abi3 only from Python 3.11, but its slot and its struct
//! are the same in 3.9. The exporter is a subclass of `tuple` that holds one `Region`, so that it
//! needs no other slot.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyTuple};

use super::objects::Object;
use crate::frontend::{DenseBuffer, Payload, SharedKeepAlive};
use crate::wire::{Dtype, Layout};

const GET_BUFFER_SLOT: c_int = 1;
const WRITABLE: c_int = 0x1;
const FORMAT: c_int = 0x4;
const SHAPE: c_int = 0x8;
const STRIDES: c_int = 0x10;

/// `Py_buffer`.
#[repr(C)]
struct RawBuffer {
    address: usize,
    exporter: *mut ffi::PyObject,
    size: isize,
    element: isize,
    readonly: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

/// Row-major memory.
#[pyclass(frozen, module = "cudashare")]
pub struct Region {
    address: usize,
    size: usize,
    element: usize,
    writable: bool,
    format: CString,
    shape: Vec<isize>,
    strides: Vec<isize>,
    _keep_alive: SharedKeepAlive,
}

/// The `struct` module's code for a dtype, as NumPy spells it, or `None` if there is none.
pub fn format(dtype: &Dtype) -> Option<&'static str> {
    let dtype = dtype.dlpack()?;
    let by_size = dtype.bits.checked_ilog2()?.checked_sub(3)? as usize;
    let codes: &[&str] = match dtype.code {
        0 => &["b", "h", "i", "l"],
        1 => &["B", "H", "I", "L"],
        2 => &["", "e", "f", "d"],
        5 => &["", "", "", "Zf", "Zd"],
        6 => &["?"],
        _ => &[],
    };
    codes.get(by_size).copied().filter(|code| !code.is_empty())
}

impl Region {
    pub fn of(dense: &DenseBuffer, format: &str) -> PyResult<Self> {
        let Layout { shape, strides, .. } =
            Layout::new(dense.layout.dtype.clone(), &dense.layout.shape, None);
        let element = dense.layout.dtype.size();
        Ok(Self {
            address: dense.address,
            size: dense.size,
            element,
            writable: dense.writable,
            format: CString::new(format)?,
            shape: shape.iter().map(|&count| count as isize).collect(),
            strides: strides
                .iter()
                .map(|&step| step.wrapping_mul(element as i64) as isize)
                .collect(),
            _keep_alive: dense.keep_alive.clone(),
        })
    }

    pub fn bytes(Payload { range, keep_alive }: Payload) -> Self {
        let (address, size, format) = (range.start, range.len(), c"B".into());
        let (shape, strides) = (vec![size as isize], vec![1]);
        Self {
            address,
            size,
            element: 1,
            writable: true,
            format,
            shape,
            strides,
            _keep_alive: keep_alive,
        }
    }

    pub fn into_view(self, py: Python<'_>) -> PyResult<Bound<'_, PyMemoryView>> {
        PyMemoryView::from(&exporter(py)?.call1(((self,),))?)
    }
}

fn exporter(py: Python<'_>) -> PyResult<Object<'_>> {
    static CLASS: OnceLock<Py<PyAny>> = OnceLock::new();
    if let Some(class) = CLASS.get() {
        return Ok(class.bind(py).clone());
    }
    let get = ffi::PyType_Slot { slot: GET_BUFFER_SLOT, pfunc: get_buffer as *mut c_void };
    let mut slots = [get, ffi::PyType_Slot { slot: 0, pfunc: null_mut() }];
    let mut spec = ffi::PyType_Spec {
        name: c"cudashare.Memory".as_ptr(),
        basicsize: 0,
        itemsize: 0,
        flags: ffi::Py_TPFLAGS_DEFAULT as _,
        slots: slots.as_mut_ptr(),
    };
    let bases = PyTuple::new(py, [py.get_type::<PyTuple>()])?;
    // SAFETY: it copies the slots, keeps the static name, and returns a new reference or null.
    let class = unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpecWithBases(&mut spec, bases.as_ptr()))
    }?;
    // It is made before this, so no lock is held while Python runs.
    Ok(CLASS.get_or_init(|| class.unbind()).bind(py).clone())
}

unsafe extern "C" fn get_buffer(
    this: *mut ffi::PyObject,
    out: *mut RawBuffer,
    wanted: c_int,
) -> c_int {
    Python::attach(|py| {
        // SAFETY: Python passes a live object.
        let described = describe(unsafe { Bound::from_borrowed_ptr(py, this) }, wanted);
        // SAFETY: Python passes room for the struct.
        unsafe {
            (*out).exporter = null_mut();
            described.map(|buffer| out.write(buffer)).map_err(|error| error.restore(py))
        }
    })
    .map_or(-1, |()| 0)
}

/// The pointers lead into the region, which the exporter keeps and nothing changes.
fn describe(exporter: Object, wanted: c_int) -> PyResult<RawBuffer> {
    let region = exporter.get_item(0)?.cast_into::<Region>()?;
    let region = region.get();
    if wanted & WRITABLE != 0 && !region.writable {
        return Err(PyBufferError::new_err("this buffer is read-only"));
    }
    let list = |flag: c_int, list: &[isize]| match wanted & flag != 0 && !list.is_empty() {
        true => list.as_ptr(),
        false => null(),
    };
    Ok(RawBuffer {
        // Some libraries take a null pointer for an error, also where there are no bytes.
        address: if region.size == 0 { region.format.as_ptr() as usize } else { region.address },
        exporter: exporter.into_ptr(),
        size: region.size as isize,
        element: region.element as isize,
        readonly: (!region.writable).into(),
        dimensions: if wanted & SHAPE != 0 { region.shape.len() as c_int } else { 1 },
        format: if wanted & FORMAT != 0 { region.format.as_ptr() } else { null() },
        shape: list(SHAPE, &region.shape),
        strides: list(STRIDES, &region.strides),
        suboffsets: null(),
        internal: null_mut(),
    })
}
