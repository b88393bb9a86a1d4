//! What the shim calls: the operators, and the deleter of the storages that it makes.
//!
//! Each pointer argument is as `cpp/shim/tables.h` describes it, which makes these calls sound.
#![allow(unsafe_code)]

use std::ffi::c_int;

use super::channels;
use super::results::Wanted;
use crate::Result;
use crate::cuda::Gpu;
use crate::frontend::{
    self, DEFAULT_DEPTH, ReaderOptions, ShareOptions, StreamChoice, Target, TorchRuntime,
    ValueBuilder, Writer,
};
use crate::status::{guard, last_error, write_text};
use crate::tensor::{Opened, ViewHandle};
use crate::torch::tables::{Core, Dense, Entries, Opaque, Sink, Text, TextBuffer, VERSION, slice};
use crate::torch::{self, Shim, stream};
use crate::wire::{Layout, Name, Node, Pattern, TokenOrName, Tree};

/// Loads the shim, which registers the operators, unless that has been done.
#[inline]
pub fn shim() -> Result<&'static Shim> {
    Shim::load(&CORE)
}

/// The libtorch that is loaded. Its shim is loaded at the first use.
pub struct LoadedTorch;

impl TorchRuntime for LoadedTorch {
    fn accept(&self, tree: &Tree) -> Result<()> {
        let shim = shim()?;
        torch::accept(tree, &shim.torch.version, |dtype| shim.has(dtype))
    }

    fn prepare(&self, gpu: Option<&'static Gpu>) -> Result<&'static Gpu> {
        shim()?.prepare(gpu)
    }
}

fn target(wanted: Wanted) -> Target<Wanted> {
    Target::new(wanted, Some(&LoadedTorch), None)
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

fn builder() -> ValueBuilder {
    ValueBuilder::new(Some(StreamChoice::Torch(&LoadedTorch)), None)
}

unsafe fn add(value: &mut ValueBuilder, tensor: Opaque) -> Result<()> {
    // SAFETY: the operator's argument outlives the call.
    let (layout, storage) = unsafe { shim()?.describe(tensor) }?;
    value.tensor(layout, storage, None)
}

unsafe fn value(tensor: Opaque) -> Result<ValueBuilder> {
    let mut value = builder();
    // SAFETY: as above.
    unsafe { add(&mut value, tensor) }.map(|()| value)
}

unsafe fn dict(entries: &Entries) -> Result<ValueBuilder> {
    let mut value = builder();
    value.begin(Node::Dict, entries.count)?;
    // SAFETY: as above.
    unsafe {
        let tensors = slice(entries.tensors, entries.count);
        for (key, &tensor) in slice(entries.keys, entries.count).iter().zip(tensors) {
            let Ok(key) = str::from_utf8(key.bytes()) else {
                bail!(NotShareable, "a key of this dict is not UTF-8 text. Rename it.");
            };
            value.scalar(Node::Str(key.into()))?;
            add(&mut value, tensor)?;
        }
    }
    Ok(value)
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
    value: ValueBuilder,
    (readers, ttl, copy): (Option<&i64>, Option<&f64>, Option<&bool>),
    token: TextBuffer,
) -> Result<()> {
    let (readers, ttl, copy) = (readers.copied(), ttl.copied(), copy.copied());
    let text = value.share(ShareOptions { readers, ttl, copy, readonly: false })?;
    // SAFETY: the shim passes a buffer, which every token fits.
    unsafe { write_text(&text, token.cast()) };
    Ok(())
}

unsafe fn send_value(channel: Text, value: ValueBuilder) -> Result<u64> {
    // SAFETY: the operator's argument outlives the call.
    Writer::find_or_open(Name::parse(unsafe { channel.bytes() })?, DEFAULT_DEPTH)?
        .send(value, None, None, None)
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
        let source = TokenOrName::parse(source.bytes())?;
        give_dict(target(Wanted::Dict).open(&source, timeout.copied())?, sink)
    })
}

unsafe extern "C" fn open(source: Text, timeout: Option<&f64>, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let source = TokenOrName::parse(source.bytes())?;
        give(target(Wanted::Tensor).open(&source, timeout.copied())?, result)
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
        let (name, options) = (
            Name::parse(text.bytes())?,
            ShareOptions { copy: copy.copied(), ..ShareOptions::DEFAULT },
        );
        value(tensor)?.publish(&name, options).map(|published| version.write(published as i64))
    })
}

unsafe extern "C" fn unpublish(text: Text) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| frontend::unpublish(&Name::parse(unsafe { text.bytes() })?))
}

unsafe extern "C" fn empty(dense: &Dense, device: Text, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let target = target(Wanted::Tensor);
        let place = target.place(&String::from_utf8_lossy(device.bytes()))?;
        give(target.empty(layout(dense)?, place)?, result)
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
        give(target(Wanted::Tensor).wrap(address, layout(dense)?, None, copy)?, result)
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
        let (handle, ordinal) = (handle.bytes(), device.try_into().unwrap_or(i32::MAX));
        give(
            target(Wanted::Tensor).open_ipc_handle(handle, offset, layout(dense)?, ordinal)?,
            result,
        )
    })
}

unsafe extern "C" fn open_writer(channel: Text, depth: i64) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| channels::open_writer(Name::parse(unsafe { channel.bytes() })?, depth))
}

unsafe extern "C" fn open_reader(channel: Text, mode: Text, reconnect: bool) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let mode = ReaderOptions::mode(&String::from_utf8_lossy(mode.bytes()))?;
        let options = ReaderOptions { mode, reconnect, ..Default::default() };
        channels::reader(Pattern::parse(channel.bytes())?, Some(options), None).map(drop)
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
        give(
            channels::recv(
                Pattern::parse(channel.bytes())?,
                timeout.copied(),
                &target(Wanted::Tensor),
            )?
            .data,
            result,
        )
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
        let frame = channels::recv(
            Pattern::parse(channel.bytes())?,
            timeout.copied(),
            &target(Wanted::Dict),
        )?;
        write_text(frame.completion.source.as_str(), source.cast());
        seq.write(frame.seq as i64);
        give_dict(frame.data, sink)
    })
}

unsafe extern "C" fn recv_exactly(channel: Text, dense: &Dense, result: *mut Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let wanted = Wanted::Exactly(layout(dense)?);
        give(channels::recv(Pattern::parse(channel.bytes())?, None, &target(wanted))?.data, result)
    })
}

unsafe extern "C" fn close(channel: Text) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| channels::close(&Pattern::parse(unsafe { channel.bytes() })?))
}
