//! The extension module `cudashare._core`. A warm `share` or `open` runs no Python code.

mod errors;
mod memoryview;
mod pool;
mod torch;
mod array;
mod buffer;
mod channel;
mod compat;
mod create;
mod dlpack;
mod frame;
mod framework;
mod interface;
mod models;
mod pack;
mod packed;
mod shared_stream;
mod streams;
mod unpack;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};

use crate::os::trace::step;
use crate::share as core;
use crate::share::ShareOptions;
use crate::wire::{Name, TokenOrName};
use framework::Target;
use pack::Packer;
use streams::Choice;

type Object<'py> = Bound<'py, PyAny>;

/// The Python half of the binding.
fn adapters(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("cudashare._adapters")
}

/// Reads a token or a name from `str` or `bytes`.
fn parse<T>(text: &Object, parse: fn(&[u8]) -> crate::Result<T>) -> PyResult<T> {
    let bytes = match (text.cast::<PyString>(), text.cast::<PyBytes>()) {
        // A lone surrogate gets the answer that any other bytes that are not UTF-8 get.
        (Ok(text), _) => text.encode_utf8().unwrap_or_else(|_| PyBytes::new(text.py(), &[0x80])),
        (_, Ok(bytes)) => bytes.clone(),
        _ => adapters(text.py())?.call_method1("as_bytes", (text,))?.cast_into()?,
    };
    Ok(parse(bytes.as_bytes())?)
}

/// Returns a token with which another process can open `x`, a tensor or a tree of tensors.
///
/// The token opens `readers` times (None: any number) within `ttl` seconds (None: until revoked),
/// and keeps the memory alive until then. `copy=None` copies ordinary CPU memory and nothing else,
/// `copy=False` never copies, and `copy=True` shares a snapshot. Work enqueued on `stream` before
/// this call is seen by work enqueued after `open`.
#[pyfunction]
#[pyo3(
    signature = (x, *, readers=Some(1), ttl=Some(300.0), copy=None, readonly=false, stream=None),
    text_signature = "(x, *, readers=1, ttl=300.0, copy=None, readonly=False, stream=None)"
)]
fn share(
    x: &Object,
    readers: Option<i64>,
    ttl: Option<f64>,
    copy: Option<bool>,
    readonly: bool,
    stream: Option<&Object>,
) -> PyResult<String> {
    step("Python");
    let (value, choice) = Packer::pack(x, Choice::new(stream)?)?;
    step("torch describes the tensor");
    let options = ShareOptions { readers, ttl, copy, readonly };
    Ok(x.py().detach(|| core::share(None, value, options, &|gpu| choice.pick(gpu)))?.text())
}

/// Returns the value behind a token or a published name, in the same memory.
///
/// It waits up to `timeout` seconds for a name to appear, and does not wait for the GPU.
/// `framework` is "torch", "cupy", "jax", "numpy" or "dlpack".
#[pyfunction]
#[pyo3(
    signature = (source, *, timeout=Some(core::TIME_TO_APPEAR), stream=None, framework=None),
    text_signature = "(source, *, timeout=10.0, stream=None, framework=None)"
)]
fn open<'py>(
    source: &Object<'py>,
    timeout: Option<f64>,
    stream: Option<&Object<'py>>,
    framework: Option<&str>,
) -> PyResult<Object<'py>> {
    step("Python");
    let py = source.py();
    let (source, target) =
        (parse(source, TokenOrName::parse)?, Target::new(py, framework, stream)?);
    let opened = py.detach(|| core::open(&source, timeout, &target))?;
    if let (Some(stream), Some(view)) = (stream, opened.views.first()) {
        streams::keep_alive(view, stream)?;
    }
    unpack::unpack(py, opened, target.framework)
}

/// Ends a token of this process early. Holders keep what they opened.
#[pyfunction]
fn revoke(token: &Object) -> PyResult<()> {
    let parsed = parse(token, TokenOrName::token)?;
    Ok(token.py().detach(|| core::revoke(parsed))?)
}

/// Waits until that token, or every counted token of this process, is opened and its data is
/// finished. The process may then exit. False at the timeout, or if one ended unopened.
#[pyfunction]
#[pyo3(signature = (token=None, *, timeout=None))]
fn wait_opened(py: Python, token: Option<&Object>, timeout: Option<f64>) -> PyResult<bool> {
    let token = token.map(|token| parse(token, TokenOrName::token)).transpose()?;
    Ok(py.detach(|| core::wait_opened(token, timeout))?)
}

/// Waits until no open is left and every reader is done, GPU work included. The memory may then
/// be overwritten. False at the timeout.
#[pyfunction]
#[pyo3(signature = (token, *, timeout=None))]
fn wait_released(token: &Object, timeout: Option<f64>) -> PyResult<bool> {
    let parsed = parse(token, TokenOrName::token)?;
    Ok(token.py().detach(|| core::wait_released(parsed, timeout))?)
}

/// Waits until an opened value is finished. Raises PeerDiedError if its owner died first.
#[pyfunction]
#[pyo3(signature = (x, *, timeout=None))]
fn wait(x: &Object, timeout: Option<f64>) -> PyResult<()> {
    let storages: Vec<_> = Packer::leaves(x)?.into_iter().map(|(_, storage)| storage).collect();
    Ok(x.py().detach(move || crate::tensor::wait(&storages, timeout))?)
}

/// Lets any number of processes open `x` by name, and returns its version.
///
/// Publishing again replaces the value in one step, and holders keep the old one.
#[pyfunction]
#[pyo3(signature = (name, x, *, copy=None, readonly=false, stream=None))]
fn publish(
    name: &Object,
    x: &Object,
    copy: Option<bool>,
    readonly: bool,
    stream: Option<&Object>,
) -> PyResult<u64> {
    let name = parse(name, Name::parse)?;
    let (value, choice) = Packer::pack(x, Choice::new(stream)?)?;
    Ok(x.py().detach(|| {
        core::publish(
            &name,
            value,
            ShareOptions { copy, readonly, ..ShareOptions::DEFAULT },
            &|gpu| choice.pick(gpu),
        )
    })?)
}

/// Withdraws a name that this process published. Holders keep what they opened.
#[pyfunction]
fn unpublish(name: &Object) -> PyResult<()> {
    let parsed = parse(name, Name::parse)?;
    Ok(name.py().detach(|| core::unpublish(&parsed))?)
}

/// Says that `x` is also used on `stream`, so that its memory is kept until that work is done.
#[pyfunction]
fn record_stream(x: &Object, stream: &Object) -> PyResult<()> {
    let choice = Choice::new(Some(stream))?;
    for (leaf, storage) in Packer::leaves(x)? {
        let Some(gpu) = storage.place().gpu() else { continue };
        let (views, picked) = (storage.views(), choice.pick(gpu)?);
        for view in &views {
            view.lease.use_on(picked);
            streams::keep_alive(view, stream)?;
        }
        if !storage.is_view() {
            adapters(x.py())?.call_method1("record_stream", (leaf, stream))?;
        }
    }
    Ok(())
}

/// Counts what this process shares and holds. Each count falls to 0 within 3 s of the last use.
#[pyfunction]
fn stats(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    pyo3::types::IntoPyDict::into_py_dict(core::stats(), py)
}

/// Closes the writers, and finishes the blocks of shared streams.
#[pyfunction]
fn _flush(py: Python) {
    py.detach(crate::os::exit::flush);
}

/// Flushes, and stops the background threads from touching Python again.
#[pyfunction]
fn _begin_exit(py: Python) {
    _flush(py);
    py.detach(|| crate::os::exit::INTERPRETER.close());
}

#[cfg(feature = "trace")]
#[pyfunction]
fn _trace() -> Vec<crate::os::trace::noted::TracedStep> {
    crate::os::trace::noted::take()
}

/// Runs the `cudashare` command, and returns its exit status.
#[pyfunction]
fn _main(py: Python, arguments: Vec<OsString>, relaunch: Vec<OsString>) -> i32 {
    py.detach(|| crate::cli::main(arguments, &relaunch))
}

#[pymodule(gil_used = true)]
mod _core {
    #[cfg(feature = "trace")]
    #[pymodule_export]
    use super::_trace;
    #[pymodule_export]
    use super::{
        _begin_exit, _flush, _main, array::Array, channel::Loan, channel::Reader, channel::Writer,
        create::empty, create::from_pointer, create::open_ipc_handle, frame::Frame,
        models::_is_readonly, models::wait_published, open, publish, record_stream, revoke, share,
        shared_stream::_Member, stats, torch::_use_torch, unpublish, wait, wait_opened,
        wait_released,
    };
    #[pymodule_export]
    use super::{
        buffer::Buffer, buffer::unsafe_buffer, compat::_convert_torch_handle,
        compat::_open_torch_export, compat::_settle_torch_counters, packed::Incoming,
        packed::Outgoing,
    };
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init() {
        crate::os::deadline::on_signals(super::errors::interrupted);
    }
}
