//! What the shim calls: the operators.
//!
//! Each pointer argument is as `cpp/shim/tables.h` describes it, which makes these calls sound.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;

use super::channels;
use super::results::Wanted;
use crate::Result;
use crate::cuda::{Gpu, Place};
use crate::frontend::{
    self, DEFAULT_DEPTH, OpenOptions, ReaderOptions, ShareOptions, StreamChoice, Target,
    TorchRuntime, ValueBuilder, Writer,
};
use crate::status::{guard, last_error, write_text};
use crate::tensor::Opened;
use crate::torch::tables::{
    Core, Dense, Entries, Maybe, Opaque, Sink, Text, TextBuffer, VERSION, slice,
};
use crate::torch::{self, Shim, release};
use crate::wire::{Few, Label, Layout, Name, Node, Pattern, TokenOrName, Tree};

/// Loads the shim, which registers the operators, unless that has been done.
#[inline]
pub fn shim() -> Result<&'static Shim> {
    // Python has set its own by now, if this is Python.
    Shim::load(&CORE).inspect(|_| _ = frontend::COPY_WARNING.get_or_init(|| warn))
}

fn warn(message: &str) -> Result<()> {
    shim()?.warn(message)
}

/// Moves their storages into our own memory.
///
/// # Safety
/// Each is a live `c10::TensorImpl`.
pub unsafe fn share_memory(tensors: &[Opaque]) -> Result<()> {
    let (mut all, mut kept) = (Vec::new(), BTreeMap::new());
    for &tensor in tensors {
        // SAFETY: the caller's promise.
        let (movable, reference) = unsafe { shim()?.movable(tensor) }?;
        kept.insert(movable.storage, reference);
        all.push(movable);
    }
    // SAFETY: `kept` has one reference to each storage.
    unsafe { frontend::share_memory(&all, &LoadedTorch, warn) }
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

fn target(sink: &Sink) -> Target<Wanted> {
    Target::new(if sink.is_dict { Wanted::Dict } else { Wanted::Tensor }, Some(&LoadedTorch), None)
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
    is_copy,
    share_memory: share_memory_of,
};

// The next functions are unsafe for one reason. Their pointers are the arguments and result places
// of an operator, which the shim keeps valid for the call.

unsafe fn layout(raw: &Dense) -> Result<Layout> {
    // SAFETY: the operator's argument outlives the call.
    let shape = unsafe { slice(raw.shape, raw.dimensions) };
    Ok(Layout::new(shim()?.dtype(raw.scalar_type)?, shape, None))
}

unsafe fn place(device: Text, sink: &Sink) -> Result<Place> {
    // SAFETY: as above.
    target(sink).place(&String::from_utf8_lossy(unsafe { device.bytes() }))
}

unsafe fn value(x: &Entries) -> Result<ValueBuilder> {
    let mut value = ValueBuilder::new(Some(StreamChoice::Torch(&LoadedTorch)), None);
    x.is_dict.then(|| value.begin(Node::Dict, x.count)).transpose()?;
    // SAFETY: as above. A dict has a key for each tensor.
    unsafe {
        for (at, &tensor) in slice(x.tensors, x.count).iter().enumerate() {
            if x.is_dict {
                let Ok(key) = str::from_utf8(x.keys.add(at).read().bytes()) else {
                    bail!(NotShareable, "a key of this dict is not UTF-8 text. Rename it.");
                };
                value.scalar(Node::Str(key.into()))?;
            }
            let (layout, storage) = shim()?.describe(tensor)?;
            value.tensor(layout, storage, None)?;
        }
    }
    Ok(value)
}

unsafe fn give(Opened { tree, views }: Opened, sink: &Sink) -> Result<()> {
    let shim = shim()?;
    let storages = views.into_iter().map(|view| shim.storage(view)).collect::<Result<Few<_>>>()?;
    tree.tensors.iter().enumerate().try_for_each(|(at, layout)| {
        let key = if let Some(Node::Str(key)) = tree.nodes.get(2 * at + 1) { key } else { "" };
        let tensor = shim.tensor(&storages[layout.storage as usize], layout)?;
        // SAFETY: the sink is the shim's, and takes over the tensor.
        let status = unsafe { (sink.put)(sink, Text::of(key), tensor) };
        shim.outcome(status).map_err(|why| error!(Resource, "torch could not make the dict: {why}"))
    })
}

unsafe extern "C" fn share(
    x: &Entries,
    readers: Maybe<i64>,
    ttl: Maybe<f64>,
    copy: Maybe<bool>,
    token: TextBuffer,
) -> c_int {
    let (readers, ttl, copy) = (readers.copied(), ttl.copied(), copy.copied());
    let options = ShareOptions { readers, ttl, copy, ..ShareOptions::DEFAULT };
    // SAFETY: see the top of the file.
    guard(|| unsafe { value(x)?.share(options).map(|text| write_text(&text, token)) })
}

unsafe extern "C" fn open(
    source: Text,
    timeout: Maybe<f64>,
    copy: Maybe<bool>,
    device: Maybe<Text>,
    sink: &Sink,
) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let device = device.map(|&name| place(name, sink)).transpose()?;
        let (timeout, copy) = (timeout.copied(), copy.copied());
        let options = OpenOptions { timeout, copy, device, ..OpenOptions::DEFAULT };
        give(target(sink).open(&TokenOrName::parse(source.bytes())?, options)?, sink)
    })
}

unsafe extern "C" fn publish(name: Text, x: &Entries, copy: Maybe<bool>, out: *mut i64) -> c_int {
    let options = ShareOptions { copy: copy.copied(), ..ShareOptions::DEFAULT };
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        value(x)?.publish(&Name::parse(name.bytes())?, options).map(|n| out.write(n as i64))
    })
}

unsafe extern "C" fn unpublish(name: Text) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| frontend::unpublish(&Name::parse(unsafe { name.bytes() })?))
}

unsafe extern "C" fn empty(dense: &Dense, device: Text, sink: &Sink) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe { give(target(sink).empty(layout(dense)?, place(device, sink)?)?, sink) })
}

unsafe extern "C" fn from_pointer(address: usize, dense: &Dense, copy: bool, sink: &Sink) -> c_int {
    // SAFETY: see the top of the file. The operator's caller keeps the memory alive.
    guard(|| unsafe { give(target(sink).wrap(address, layout(dense)?, None, copy)?, sink) })
}

unsafe extern "C" fn open_ipc_handle(
    handle: Text,
    offset: i64,
    dense: &Dense,
    device: i64,
    sink: &Sink,
) -> c_int {
    let ordinal = (device != 0).then(|| device.try_into().unwrap_or(i32::MAX));
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        give(target(sink).open_ipc_handle(handle.bytes(), offset, layout(dense)?, ordinal)?, sink)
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

unsafe extern "C" fn send(channel: Text, x: &Entries, seq: *mut i64) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let (frame, name) = (value(x)?, Name::parse(channel.bytes())?);
        let writer = Writer::find_or_open(name, DEFAULT_DEPTH)?;
        writer.send(frame, Label::new(None, None)?, None).map(|sent| seq.write(sent as i64))
    })
}

unsafe extern "C" fn recv(
    channel: Text,
    timeout: Maybe<f64>,
    exactly: Maybe<Dense>,
    sink: &Sink,
    source: TextBuffer,
    seq: *mut i64,
) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        let mut target = target(sink);
        if let Some(dense) = exactly {
            target.format = Wanted::Exactly(layout(dense)?);
        }
        let frame = channels::recv(Pattern::parse(channel.bytes())?, timeout.copied(), &target)?;
        write_text(frame.completion.source.as_str(), source);
        seq.write(frame.seq as i64);
        give(frame.data, sink)
    })
}

unsafe extern "C" fn close(channel: Text) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| channels::close(&Pattern::parse(unsafe { channel.bytes() })?))
}

unsafe extern "C" fn is_copy(tensor: Opaque, result: *mut bool) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe {
        frontend::info(&[shim()?.describe(tensor)?.1]).map(|info| result.write(info.copied))
    })
}

unsafe extern "C" fn share_memory_of(tensor: Opaque) -> c_int {
    // SAFETY: see the top of the file.
    guard(|| unsafe { share_memory(&[tensor]) })
}
