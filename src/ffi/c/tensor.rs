//! Making tensors, and describing them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::NonNull;

use super::arguments::{Out, array, device, device_number, give, give_new, required, text};
use super::streams::stream;
use crate::os::Global;
use crate::status::guard;
use crate::wire::{Few, MAX_DIMENSIONS};
use crate::{Device, Dtype, Layout, Result, Tensor, Value};

#[repr(C)]
pub struct RawLayout {
    dtype: *const c_char,
    dimensions: usize,
    shape: *const i64,
    strides: *const i64,
}

#[repr(C)]
struct RawTensor {
    data: *mut c_void,
    layout: RawLayout,
    device: i32,
    flags: u32,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// Calls C's deleter when it is dropped.
struct DeleterCall(Deleter, usize);

impl Drop for DeleterCall {
    fn drop(&mut self) {
        // SAFETY: the caller gave it for this one call.
        self.0.inspect(|deleter| unsafe { deleter(self.1 as _) });
    }
}

/// # Safety
/// Its pointers are as the header says.
pub unsafe fn layout(raw: Option<&RawLayout>) -> Result<Layout> {
    let &RawLayout { dtype, dimensions, shape, strides } = required("layout", raw)?;
    if dimensions > MAX_DIMENSIONS {
        bail!(InvalidArgument, "this layout has {dimensions} dimensions, and the limit is 64");
    }
    // SAFETY: the caller's promise.
    unsafe {
        let layout =
            Layout::new(array("shape", shape, dimensions)?, text("dtype", dtype)?.parse()?);
        Ok(match strides.is_null() {
            true => layout,
            false => layout.strided(array("strides", strides, dimensions)?),
        })
    }
}

/// The name with a terminator. Only known dtypes get here, so there are few.
fn name(dtype: &Dtype) -> *const c_char {
    static NAMES: Global<BTreeMap<String, &CStr>> = Global::new();
    let mut names = NAMES.lock();
    let known = names.get(dtype.name()).copied();
    let new = || CString::new(dtype.name()).unwrap_or_default().into_boxed_c_str();
    known.unwrap_or_else(|| names.entry(dtype.name().into()).or_insert(Box::leak(new()))).as_ptr()
}

fn tensor(value: Option<&Value>) -> Result<&Tensor> {
    let value = required("value", value)?;
    value.as_tensor().ok_or_else(|| value.is_not("a tensor"))
}

fn give_tensor(result: Out<Box<Value>>, make: impl FnOnce() -> Result<Tensor>) -> c_int {
    give_new(result, || make().map(Value::Tensor))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_empty(
    raw: Option<&RawLayout>,
    number: i32,
    handle: *mut c_void,
    result: Out<Box<Value>>,
) -> c_int {
    // SAFETY: the header's contract.
    give_tensor(result, || unsafe {
        Tensor::empty_on(layout(raw)?, device(number)?, &stream(handle))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_wrap_device(
    data: *mut c_void,
    raw: Option<&RawLayout>,
    deleter: Deleter,
    context: *mut c_void,
    handle: *mut c_void,
    result: Out<Box<Value>>,
) -> c_int {
    let owner = DeleterCall(deleter, context as usize);
    // SAFETY: the header's contract.
    give_tensor(result, || unsafe {
        Tensor::from_device_pointer(data, layout(raw)?, owner, &stream(handle))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_wrap_host(
    data: *mut c_void,
    raw: Option<&RawLayout>,
    deleter: Deleter,
    context: *mut c_void,
    result: Out<Box<Value>>,
) -> c_int {
    let owner = DeleterCall(deleter, context as usize);
    // SAFETY: the header's contract.
    give_tensor(result, || unsafe { Tensor::from_host_pointer(data, layout(raw)?, owner) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_copy_device(
    data: *const c_void,
    raw: Option<&RawLayout>,
    handle: *mut c_void,
    result: Out<Box<Value>>,
) -> c_int {
    // SAFETY: the header's contract.
    give_tensor(result, || unsafe {
        Tensor::copy_of_device_pointer(data, layout(raw)?, &stream(handle))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_open_ipc_handle(
    ipc: Option<&[u8; 64]>,
    offset: usize,
    raw: Option<&RawLayout>,
    number: i32,
    handle: *mut c_void,
    result: Out<Box<Value>>,
) -> c_int {
    give_tensor(result, || {
        let Device::Cuda(ordinal) = device(number)? else {
            bail!(InvalidArgument, "an IPC handle names GPU memory. Give that GPU's ordinal.");
        };
        let ipc = required("handle", ipc)?;
        // SAFETY: the header's contract.
        unsafe { Tensor::open_ipc_handle(ipc, offset, layout(raw)?, ordinal, &stream(handle)) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_as_tensor(value: Option<&Value>, result: Out<RawTensor>) -> c_int {
    give(result, || {
        let tensor = tensor(value)?;
        let (shape, strides) = (tensor.shape(), tensor.strides().as_ptr());
        let (dtype, dimensions) = (name(&tensor.dtype()), shape.len());
        let flags = [tensor.is_readonly(), tensor.is_conjugate(), tensor.is_negative()];
        Ok(RawTensor {
            data: tensor.data_ptr(),
            layout: RawLayout { dtype, dimensions, shape: shape.as_ptr(), strides },
            device: device_number(tensor.device()),
            flags: flags.iter().enumerate().map(|(bit, &set)| u32::from(set) << bit).sum(),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_torch_dtype(scalar_type: i32, result: Out<*const c_char>) -> c_int {
    give(result, || Dtype::from_torch(scalar_type).map(|dtype| name(&dtype)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_from_torch(raw: *mut c_void, result: Out<Box<Value>>) -> c_int {
    give_tensor(result, || {
        let raw = required("tensor", NonNull::new(raw))?;
        // SAFETY: the header's contract.
        unsafe { Tensor::from_torch(raw.as_ptr()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_to_torch(
    values: *const Option<&Value>,
    count: usize,
    mut results: *mut *mut c_void,
) -> c_int {
    // SAFETY: the header's contract. There is one result for each value.
    guard(|| unsafe {
        if count > 0 {
            required("tensors", NonNull::new(results))?.write_bytes(0, count);
        }
        let tensors = array("values", values, count)?.iter().map(|&value| tensor(value));
        Tensor::to_torch(tensors.collect::<Result<Few<_>>>()?.into_iter(), |tensor| {
            results.write(tensor);
            results = results.add(1);
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_torch_share_memory(raw: *const *mut c_void, count: usize) -> c_int {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let tensors = array("tensors", raw, count)?;
        tensors.iter().try_for_each(|&one| required("tensors", NonNull::new(one)).map(drop))?;
        crate::ops::share_memory(tensors)
    })
}
