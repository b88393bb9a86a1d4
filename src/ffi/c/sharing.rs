//! Tokens and names.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;

use super::arguments::{
    Out, any_device, bytes, duration, give, give_new, offer, options, required, text,
};
use super::streams::stream;
use crate::status::{guard, write_text};
use crate::{Info, OpenOptions, Result, ShareOptions, Value};

const UNLIMITED: i64 = -1;

#[repr(C)]
struct RawOptions {
    size: usize,
    readers: i64,
    ttl: f64,
    copy: i32,
    readonly: u8,
}

#[repr(C)]
struct RawOpenOptions {
    size: usize,
    timeout: f64,
    copy: i32,
    device: i32,
}

#[repr(C)]
struct RawInfo {
    size: usize,
    version: u64,
    copied: u8,
    reason: [u8; 32],
    route: [u8; 32],
    name: [u8; 256],
}

fn copy(number: i32) -> Result<Option<bool>> {
    match number {
        -1 => Ok(None),
        0 | 1 => Ok(Some(number == 1)),
        _ => bail!(InvalidArgument, "copy must be one of CUDASHARE_COPY_..., not {number}"),
    }
}

/// With a terminator. Each of an `Info`'s texts fits its field.
fn field<const SIZE: usize>(text: Option<&str>) -> [u8; SIZE] {
    let mut field = [0; SIZE];
    field[..SIZE - 1].iter_mut().zip(text.unwrap_or("").bytes()).for_each(|(to, from)| *to = from);
    field
}

/// # Safety
/// Both are as the header says.
unsafe fn share_options(raw: *const RawOptions, handle: *mut c_void) -> Result<ShareOptions> {
    // SAFETY: the caller's promise.
    let (raw, chosen) = unsafe { (options(raw)?, ShareOptions::new().stream(&stream(handle))) };
    let Some(raw) = raw else { return Ok(chosen) };
    let chosen = chosen.readers((raw.readers != UNLIMITED).then_some(raw.readers));
    Ok(chosen.ttl(duration("ttl", raw.ttl)?).copy(copy(raw.copy)?).readonly(raw.readonly != 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_share(
    value: Option<&Value>,
    raw: *const RawOptions,
    handle: *mut c_void,
    token: Option<NonNull<u8>>,
) -> c_int {
    // SAFETY: the header's contract. Every token fits the buffer.
    guard(|| unsafe {
        let (value, token) = (required("value", value)?, required("token", token)?);
        share_options(raw, handle)?.share(value).map(|text| write_text(&text, token.as_ptr()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_open(
    source: *const c_char,
    timeout: f64,
    handle: *mut c_void,
    result: Out<Box<Value>>,
) -> c_int {
    // SAFETY: the header's contract.
    give_new(result, || unsafe {
        let options = OpenOptions::new().timeout(duration("timeout", timeout)?);
        options.stream(&stream(handle)).open(bytes("source", source)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_open_with(
    source: *const c_char,
    raw: *const RawOpenOptions,
    handle: *mut c_void,
    result: Out<Box<Value>>,
) -> c_int {
    // SAFETY: the header's contract.
    give_new(result, || unsafe {
        let mut chosen = OpenOptions::new().stream(&stream(handle));
        if let Some(raw) = options(raw)? {
            chosen = chosen.timeout(duration("timeout", raw.timeout)?);
            chosen = chosen.copy(copy(raw.copy)?).device(any_device(raw.device)?);
        }
        chosen.open(bytes("source", source)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_info_of(value: Option<&Value>, raw: *mut RawInfo) -> c_int {
    // SAFETY: the header's contract. It is written only once its size is known.
    guard(|| unsafe {
        let size = required("info", options(raw)?)?.size;
        let Info { copied, reason, route, name, version, .. } = required("value", value)?.info()?;
        let (reason, route, name) =
            (field(reason), field(route.as_deref()), field(name.as_deref()));
        let (version, copied) = (version.unwrap_or(0), copied.into());
        raw.write(RawInfo { size, version, copied, reason, route, name });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_revoke(token: *const c_char) -> c_int {
    // SAFETY: the header's contract.
    guard(|| crate::revoke(unsafe { text("token", token) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_wait_opened(
    token: *const c_char,
    timeout: f64,
    result: Out<bool>,
) -> c_int {
    give(result, || {
        // SAFETY: the header's contract.
        let token = (!token.is_null()).then(|| unsafe { text("token", token) }).transpose()?;
        crate::wait_opened(token, duration("timeout", timeout)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_wait_released(
    token: *const c_char,
    timeout: f64,
    result: Out<bool>,
) -> c_int {
    give(result, || {
        // SAFETY: the header's contract.
        crate::wait_released(unsafe { text("token", token) }?, duration("timeout", timeout)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_publish(
    name: *const c_char,
    value: Option<&Value>,
    raw: *const RawOptions,
    handle: *mut c_void,
    version: Out<u64>,
) -> c_int {
    // SAFETY: the header's contract.
    offer(version, || unsafe {
        share_options(raw, handle)?.publish(text("name", name)?, required("value", value)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_wait_published(
    name: *const c_char,
    after: u64,
    timeout: f64,
    version: Out<u64>,
) -> c_int {
    offer(version, || {
        // SAFETY: the header's contract.
        crate::wait_published(unsafe { text("name", name) }?, after, duration("timeout", timeout)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_unpublish(name: *const c_char) -> c_int {
    // SAFETY: the header's contract.
    guard(|| crate::unpublish(unsafe { text("name", name) }?))
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_wait(value: Option<&Value>, timeout: f64) -> c_int {
    guard(|| required("value", value)?.wait(duration("timeout", timeout)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_record_stream(value: Option<&Value>, handle: *mut c_void) -> c_int {
    guard(|| {
        // SAFETY: the header's contract.
        let stream = unsafe { stream(handle) };
        required("value", value)?.tensors().try_for_each(|tensor| tensor.record_stream(&stream))
    })
}
