//! What the shim calls: the operators, and the deleter of the storages that it makes.
//!
//! Each pointer argument is as `cpp/shim/tables.h` describes it, which makes these calls sound.
#![allow(unsafe_code)]

use std::ffi::c_int;

use super::tables::{Core, Dense, Opaque, TOKEN_CAPACITY, Text, VERSION};
use super::tensor::slice;
use super::{Shim, accept, channels, parse_device, stream};
use crate::Result;
use crate::channel;
use crate::cuda::{Gpu, Stream};
use crate::manifest::{Layout, Name, Node, Pattern, Source, Tree};
use crate::share::{self, Handle, Opened, Options, Receiver, Value};
use crate::status::{guard, last_error};

pub static CORE: Core = Core {
    version: VERSION,
    last_error,
    release,
    share,
    open,
    publish,
    unpublish,
    empty,
    from_pointer,
    open_ipc_handle,
    open_writer,
    open_reader,
    send,
    recv,
    close,
};

fn shim() -> Result<&'static Shim> {
    // An operator can be called in the moment between its registration and the end of loading.
    Shim::loaded().map_or_else(Shim::load, Ok)
}

/// An operator returns one tensor, on torch's current stream.
impl Receiver for Shim {
    fn accept(&self, tree: &Tree, _: &dyn Fn(&Layout) -> bool) -> Result<()> {
        if tree.nodes[..] != [Node::Tensor] {
            bail!(
                Unsupported,
                "this value is not a single tensor, and the operator returns one. Take it in \
                 Python."
            );
        }
        accept(tree, &self.torch.version, |dtype| self.has(dtype))
    }

    fn stream(&self, gpu: &'static Gpu) -> Result<Stream> {
        stream::current(self.prepare(Some(gpu))?)
    }
}

unsafe fn layout(raw: &Dense) -> Result<Layout> {
    // SAFETY: the operator's argument outlives the call.
    Ok(Layout::new(
        shim()?.dtype(raw.scalar_type)?,
        unsafe { slice(raw.shape, raw.dimensions) },
        None,
    ))
}

unsafe fn value(tensor: Opaque) -> Result<Value> {
    // SAFETY: the operator's argument outlives the call.
    let (layout, storage) = unsafe { shim()?.describe(tensor) }?;
    let mut value = Value::default();
    value.push_tensor(layout, storage);
    Ok(value)
}

unsafe fn name(text: Text) -> Result<Name> {
    // SAFETY: as above.
    Name::parse(unsafe { slice(text.data, text.size) })
}

unsafe fn pattern(text: Text) -> Result<Pattern> {
    // SAFETY: as above.
    Pattern::parse(unsafe { slice(text.data, text.size) })
}

unsafe fn give(Opened { tree, mut views }: Opened, result: *mut Opaque) -> Result<()> {
    let (shim, layout) = (shim()?, &tree.tensors[0]);
    let storage = shim.storage(views.swap_remove(layout.storage as usize))?;
    // SAFETY: the shim passes a place for the result.
    shim.tensor(&storage, layout).map(|tensor| unsafe { result.write(tensor) })
}

unsafe extern "C" fn release(view: Opaque) {
    // SAFETY: `Shim::storage` boxed it, and a storage's deleter runs once.
    let handle = unsafe { Box::from_raw(view.cast::<Handle>()) };
    stream::note_current(&handle);
}

unsafe extern "C" fn share(
    tensor: Opaque,
    readers: Option<&i64>,
    ttl: Option<&f64>,
    copy: Option<&bool>,
    token: *mut [u8; TOKEN_CAPACITY],
) -> c_int {
    let (readers, ttl, copy) = (readers.copied(), ttl.copied(), copy.copied());
    // SAFETY: see the top of the file. A token and its terminator fit the buffer.
    guard(|| unsafe {
        let options = Options { readers, ttl, copy, readonly: false };
        let text = share::share(value(tensor)?, options, &stream::current)?.text() + "\0";
        token.cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), text.len());
        Ok(())
    })
}

unsafe extern "C" fn open(source: Text, timeout: Option<&f64>, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let source = Source::parse(slice(source.data, source.size))?;
        give(share::open(&source, timeout.copied(), shim()?)?, result)
    })
}

unsafe extern "C" fn publish(
    text: Text,
    tensor: Opaque,
    copy: Option<&bool>,
    version: *mut i64,
) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        share::publish(&name(text)?, value(tensor)?, copy.copied(), false, &stream::current)
            .map(|published| version.write(published as i64))
    })
}

unsafe extern "C" fn unpublish(text: Text) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| share::unpublish(&unsafe { name(text) }?))
}

unsafe extern "C" fn empty(dense: &Dense, device: Text, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let (shim, device) = (shim()?, String::from_utf8_lossy(slice(device.data, device.size)));
        let place = parse_device(&device, || shim.prepare(None))?;
        give(share::empty(layout(dense)?, place, shim)?, result)
    })
}

unsafe extern "C" fn from_pointer(
    address: usize,
    dense: &Dense,
    copy: bool,
    result: *mut Opaque,
) -> c_int {
    // SAFETY: see the top of the file. The operator's caller keeps the memory alive.
    guard(|| unsafe {
        give(share::from_pointer(address, layout(dense)?, None, copy, shim()?)?, result)
    })
}

unsafe extern "C" fn open_ipc_handle(
    handle: Text,
    offset: i64,
    dense: &Dense,
    device: i64,
    result: *mut Opaque,
) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let (handle, ordinal) =
            (slice(handle.data, handle.size), device.try_into().unwrap_or(i32::MAX));
        give(share::open_ipc_handle(handle, offset, layout(dense)?, ordinal, shim()?)?, result)
    })
}

unsafe extern "C" fn open_writer(channel: Text, depth: i64) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| channels::writer(unsafe { name(channel) }?, Some(depth)).map(drop))
}

unsafe extern "C" fn open_reader(channel: Text, mode: Text, reconnect: bool) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let mode = channel::Options::mode(&String::from_utf8_lossy(slice(mode.data, mode.size)))?;
        let options = channel::Options { mode, reconnect, ..Default::default() };
        channels::reader(pattern(channel)?, Some(options), None).map(drop)
    })
}

unsafe extern "C" fn send(channel: Text, tensor: Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let (value, shim) = (value(tensor)?, shim()?);
        let writer = channels::writer(name(channel)?, None)?;
        writer.send(value, None, None, None, &|gpu| shim.stream(gpu)).map(drop)
    })
}

unsafe extern "C" fn recv(channel: Text, timeout: Option<&f64>, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        give(channels::recv(pattern(channel)?, timeout.copied(), shim()?)?.data, result)
    })
}

unsafe extern "C" fn close(channel: Text) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| channels::close(&unsafe { pattern(channel) }?))
}
