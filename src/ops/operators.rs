//! What the shim calls: the operators, and the deleter of the storages that it makes.
//!
//! Each pointer argument is as `cpp/shim/tables.h` describes it, which makes these calls sound.
#![allow(unsafe_code)]

use std::ffi::c_int;

use super::channels;
use super::results::Wanted;
use crate::cuda::Place;
use crate::share::{self, ShareOptions};
use crate::status::{guard, last_error, write_text};
use crate::tensor::{self, LocalValue, Opened, ViewHandle};
use crate::torch::tables::{Core, Dense, Entries, Opaque, Sink, Text, TextBuffer, VERSION};
use crate::torch::{Shim, slice, stream};
use crate::wire::{Layout, Name, Node, Pattern, TokenOrName};
use crate::{Result, channel};

/// Loads the shim, which registers the operators, unless that has been done.
#[inline]
pub fn shim() -> Result<&'static Shim> {
    Shim::load(&CORE)
}

static CORE: Core = Core {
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
    share_dict,
    open_dict,
    send_dict,
    recv_dict,
    recv_exactly,
};

// The next functions are unsafe for one reason. Their pointers are the arguments and result places
// of an operator, which the shim keeps valid for the call.

unsafe fn layout(raw: &Dense) -> Result<Layout> {
    // SAFETY: the operator's argument outlives the call.
    Ok(Layout::new(
        shim()?.dtype(raw.scalar_type)?,
        unsafe { slice(raw.shape, raw.dimensions) },
        None,
    ))
}

unsafe fn value(tensor: Opaque) -> Result<LocalValue> {
    // SAFETY: the operator's argument outlives the call.
    let (layout, storage) = unsafe { shim()?.describe(tensor) }?;
    let mut value = LocalValue::default();
    value.push_tensor(layout, storage);
    Ok(value)
}

unsafe fn dict(entries: &Entries) -> Result<LocalValue> {
    let (shim, mut value) = (shim()?, LocalValue::default());
    value.tree.nodes.push(Node::Dict(entries.count.try_into().unwrap_or(u32::MAX)));
    // SAFETY: as above.
    unsafe {
        let tensors = slice(entries.tensors, entries.count);
        for (key, &tensor) in slice(entries.keys, entries.count).iter().zip(tensors) {
            let Ok(key) = str::from_utf8(slice(key.data, key.size)) else {
                bail!(NotShareable, "a key of this dict is not UTF-8 text. Rename it.");
            };
            let (layout, storage) = shim.describe(tensor)?;
            value.tree.nodes.push(Node::Str(key.into()));
            value.push_tensor(layout, storage);
        }
    }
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

unsafe fn give_dict(Opened { tree, views }: Opened, sink: &Sink) -> Result<()> {
    let shim = shim()?;
    let storages = views.into_iter().map(|view| shim.storage(view)).collect::<Result<Vec<_>>>()?;
    let keys = tree.nodes.iter().filter_map(|node| match node {
        Node::Str(key) => Some(Text { data: key.as_ptr(), size: key.len() }),
        _ => None,
    });
    keys.zip(&tree.tensors).try_for_each(|(key, layout)| {
        let tensor = shim.tensor(&storages[layout.storage as usize], layout)?;
        // SAFETY: the sink is the shim's, and takes over the tensor.
        shim.outcome(unsafe { (sink.put)(sink.dict, key, tensor) })
            .map_err(|why| error!(Resource, "torch could not make the dict: {why}"))
    })
}

unsafe fn share_value(
    value: LocalValue,
    (readers, ttl, copy): (Option<&i64>, Option<&f64>, Option<&bool>),
    token: TextBuffer,
) -> Result<()> {
    let (readers, ttl, copy) = (readers.copied(), ttl.copied(), copy.copied());
    let options = ShareOptions { readers, ttl, copy, readonly: false };
    let text = share::share(None, value, options, &stream::current)?.text();
    // SAFETY: the shim passes a buffer, which every token fits.
    unsafe { write_text(&text, token.cast()) };
    Ok(())
}

unsafe fn send_value(channel: Text, value: LocalValue) -> Result<u64> {
    // SAFETY: the operator's argument outlives the call.
    let (shim, writer) = (shim()?, channels::writer(unsafe { name(channel) }?, None)?);
    writer.send(value, None, None, None, &|gpu| shim.current_stream(gpu))
}

unsafe extern "C" fn release(view: Opaque) {
    // SAFETY: `Shim::storage` boxed it, and a storage's deleter runs once.
    let handle = unsafe { Box::from_raw(view.cast::<ViewHandle>()) };
    stream::note_current(&handle);
}

unsafe extern "C" fn share(
    tensor: Opaque,
    readers: Option<&i64>,
    ttl: Option<&f64>,
    copy: Option<&bool>,
    token: TextBuffer,
) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe { share_value(value(tensor)?, (readers, ttl, copy), token) })
}

unsafe extern "C" fn share_dict(
    entries: &Entries,
    readers: Option<&i64>,
    ttl: Option<&f64>,
    copy: Option<&bool>,
    token: TextBuffer,
) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe { share_value(dict(entries)?, (readers, ttl, copy), token) })
}

unsafe extern "C" fn open_dict(source: Text, timeout: Option<&f64>, sink: &Sink) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let source = TokenOrName::parse(slice(source.data, source.size))?;
        give_dict(share::open(&source, timeout.copied(), &Wanted::Dict)?, sink)
    })
}

unsafe extern "C" fn open(source: Text, timeout: Option<&f64>, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let source = TokenOrName::parse(slice(source.data, source.size))?;
        give(share::open(&source, timeout.copied(), &Wanted::Tensor)?, result)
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
        share::publish(
            &name(text)?,
            value(tensor)?,
            ShareOptions { copy: copy.copied(), ..ShareOptions::DEFAULT },
            &stream::current,
        )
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
        let place = Place::parse(&device, || shim.prepare(None))?;
        give(tensor::empty(layout(dense)?, place, &Wanted::Tensor)?, result)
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
        give(tensor::from_pointer(address, layout(dense)?, None, copy, &Wanted::Tensor)?, result)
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
        give(
            tensor::open_ipc_handle(handle, offset, layout(dense)?, ordinal, &Wanted::Tensor)?,
            result,
        )
    })
}

unsafe extern "C" fn open_writer(channel: Text, depth: i64) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| channels::writer(unsafe { name(channel) }?, Some(depth)).map(drop))
}

unsafe extern "C" fn open_reader(channel: Text, mode: Text, reconnect: bool) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let mode =
            channel::ReaderOptions::mode(&String::from_utf8_lossy(slice(mode.data, mode.size)))?;
        let options = channel::ReaderOptions { mode, reconnect, ..Default::default() };
        channels::reader(pattern(channel)?, Some(options), None).map(drop)
    })
}

unsafe extern "C" fn send(channel: Text, tensor: Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe { send_value(channel, value(tensor)?).map(drop) })
}

unsafe extern "C" fn send_dict(channel: Text, entries: &Entries, seq: *mut i64) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe { send_value(channel, dict(entries)?).map(|sent| seq.write(sent as i64)) })
}

unsafe extern "C" fn recv(channel: Text, timeout: Option<&f64>, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        give(channels::recv(pattern(channel)?, timeout.copied(), &Wanted::Tensor)?.data, result)
    })
}

unsafe extern "C" fn recv_dict(
    channel: Text,
    timeout: Option<&f64>,
    sink: &Sink,
    source: TextBuffer,
    seq: *mut i64,
) -> c_int {
    // SAFETY: see the top of the file. Every name fits the buffer.
    guard(|| unsafe {
        let frame = channels::recv(pattern(channel)?, timeout.copied(), &Wanted::Dict)?;
        write_text(frame.completion.source.as_str(), source.cast());
        seq.write(frame.seq as i64);
        give_dict(frame.data, sink)
    })
}

unsafe extern "C" fn recv_exactly(channel: Text, dense: &Dense, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let wanted = Wanted::Exactly(layout(dense)?);
        give(channels::recv(pattern(channel)?, None, &wanted)?.data, result)
    })
}

unsafe extern "C" fn close(channel: Text) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| channels::close(&unsafe { pattern(channel) }?))
}
