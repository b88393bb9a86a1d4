//! `Writer`, `Loan` and `Reader`.

use std::time::Duration;

use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};

use super::create::layout;
use super::frame::Frame;
use super::framework::Target;
use super::pack::Packer;
use super::streams::Choice;
use super::torch::Torch;
use super::unpack::unpack;
use super::{Object, parse};
use crate::channel::{self, ReaderOptions};
use crate::os::trace::step;
use crate::os::{Deadline, Local, Mutex, exit};
use crate::share::TIME_TO_APPEAR;
use crate::tensor::Receiver;
use crate::wire::{Meta, Name, Pattern};
use crate::{Kind, Result};

fn streaming(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("cudashare._streaming")
}

fn meta_tree(meta: Option<&Object>) -> PyResult<Meta> {
    meta.map(|meta| Ok(Box::new(Packer::pack(meta, Choice::Default)?.0.tree))).transpose()
}

/// Sends frames to any number of readers, through a ring of `depth` frames.
///
/// A name has one live writer. `device` puts frames there; by default they stay where they are.
#[pyclass(frozen, weakref, module = "cudashare")]
pub struct Writer(Local<channel::Writer>);

impl Writer {
    fn core(&self) -> Result<&channel::Writer> {
        self.0.get("writer")
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Ok(writer) = self.core() {
            Python::try_attach(|py| _ = py.detach(|| writer.close(exit::deadline())));
        }
    }
}

#[pymethods]
impl Writer {
    #[new]
    #[pyo3(
        signature = (name, *, depth=channel::DEFAULT_DEPTH, device=None),
        text_signature = "(name, *, depth=4, device=None)"
    )]
    fn new(name: &Object, depth: i64, device: Option<&Object>) -> PyResult<Self> {
        let (py, name) = (name.py(), parse(name, Name::parse)?);
        let device = device.map(|device| Target::new(py, None, None)?.place(device)).transpose()?;
        streaming(py)?.call_method0("flush_when_worker_ends")?;
        Ok(Self(Local::new(py.detach(|| channel::Writer::open(name, depth, device))?)))
    }

    #[getter]
    fn name(&self) -> Result<&str> {
        Ok(self.core()?.name().as_str())
    }

    #[getter]
    fn depth(&self) -> Result<usize> {
        Ok(self.core()?.depth())
    }

    /// Copies `x`, a tensor or a tree, into a slot on `stream`, and returns the frame's `seq`.
    ///
    /// It waits up to `timeout` seconds for a reader in mode "all" that is `depth` frames behind.
    #[pyo3(signature = (x, *, meta=None, timestamp_ns=None, timeout=None, stream=None))]
    fn send(
        &self,
        x: &Object,
        meta: Option<&Object>,
        timestamp_ns: Option<i64>,
        timeout: Option<f64>,
        stream: Option<&Object>,
    ) -> PyResult<u64> {
        let (writer, meta) = (self.core()?, meta_tree(meta)?);
        let (value, mut choice) = Packer::pack(x, Choice::new(stream)?)?;
        let uploads =
            choice == Choice::Default && writer.device().is_some_and(|d| d.gpu().is_some());
        if uploads && Torch::get().map(Torch::uses_cuda).transpose()? == Some(true) {
            choice = Choice::Torch;
        }
        let send = || writer.send(value, meta, timestamp_ns, timeout, &|gpu| choice.pick(gpu));
        Ok(x.py().detach(send)?)
    }

    /// A slot to fill in a `with` block. It is sent when the block ends without an error.
    ///
    /// `device` defaults to the writer's, or else the CPU. `meta` is read when the block ends.
    #[pyo3(signature = (
        shape, *, dtype, device=None, meta=None, timestamp_ns=None, timeout=None, framework=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn loan(
        slf: &Bound<Self>,
        shape: &Object,
        dtype: &Object,
        device: Option<&Object>,
        meta: Option<Py<PyAny>>,
        timestamp_ns: Option<i64>,
        timeout: Option<f64>,
        framework: Option<&str>,
    ) -> PyResult<Loan> {
        let (py, writer) = (shape.py(), slf.get().core()?);
        let (layout, target) = (layout(shape, dtype, None)?, Target::new(py, framework, None)?);
        let place = device.map(|device| target.place(device)).transpose()?;
        let (loan, opened) = py.detach(|| writer.loan(layout, place, timeout, &target))?;
        let slot = Some(unpack(py, opened, target.framework)?.unbind());
        let state = Mutex::new(LoanState { slot, loan: Some(Local::new(loan)), seq: None });
        Ok(Loan { state, target, meta, timestamp_ns, _writer: slf.clone().unbind() })
    }

    /// Waits until there are `n` readers, and returns how many there are. Raises TimeoutError.
    #[pyo3(signature = (n=1, timeout=None))]
    fn wait_for_readers(&self, py: Python, n: i64, timeout: Option<f64>) -> Result<usize> {
        py.detach(|| self.core()?.wait_for_readers(n, timeout))
    }

    /// Frees the name, and waits until the last frames are finished. Readers drain, and then end.
    fn close(&self, py: Python) -> Result<()> {
        py.detach(|| self.core().map_or(Ok(()), |writer| writer.close(Deadline::FOREVER)))
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, _details: &Bound<PyTuple>) -> Result<()> {
        self.close(_details.py())
    }

    fn __repr__(&self) -> Result<String> {
        Ok(format!("cudashare.Writer({}, depth={})", self.core()?.name(), self.depth()?))
    }
}

struct LoanState {
    slot: Option<Py<PyAny>>,
    loan: Option<Local<Box<channel::Loan>>>,
    seq: Option<u64>,
}

/// What `Writer.loan` returns: a context manager that gives the slot.
#[pyclass(frozen, module = "cudashare")]
pub struct Loan {
    /// Locked only under the GIL, and never across a call.
    state: Mutex<LoanState>,
    target: Target,
    meta: Option<Py<PyAny>>,
    timestamp_ns: Option<i64>,
    _writer: Py<Writer>,
}

#[pymethods]
impl Loan {
    /// The frame's number, once it is sent.
    #[getter]
    fn seq(&self) -> Option<u64> {
        self.state.lock().seq
    }

    fn __enter__(&self) -> Result<Py<PyAny>> {
        let slot = self.state.lock().slot.take();
        slot.ok_or_else(|| {
            error!(Closed, "this loan was used already. Ask the writer for another.")
        })
    }

    fn __exit__(&self, kind: &Object, _error: &Object, _trace: &Object) -> PyResult<()> {
        step("Python");
        let (py, loan) = (kind.py(), self.state.lock().loan.take());
        let Some(loan) = loan.filter(|_| kind.is_none()) else { return Ok(()) };
        let (loan, meta) = (loan.into_inner("loan")?, self.meta.as_ref().map(|meta| meta.bind(py)));
        let (meta, streams) = (meta_tree(meta)?, |gpu| self.target.stream(gpu));
        let seq = py.detach(|| loan.commit(meta, self.timestamp_ns, &streams))?;
        self.state.lock().seq = Some(seq);
        Ok(())
    }
}

/// Receives the frames of one or more writers. `names` may hold patterns such as "camera/*".
///
/// Mode "all" gets every frame and holds the writer back, "queue" drops the oldest, and "latest"
/// gets only the newest. With wait="stream" the current stream is ordered behind each frame, and
/// with "host" only finished frames are returned. `timeout` is the wait for writers to appear.
#[pyclass(frozen, weakref, module = "cudashare")]
pub struct Reader {
    core: Local<channel::Reader>,
    target: Target,
    description: String,
}

impl Reader {
    fn core(&self) -> Result<&channel::Reader> {
        self.core.get("reader")
    }
}

fn patterns(names: &Object) -> PyResult<Vec<Pattern>> {
    let is_text = names.is_instance_of::<PyString>() || names.is_instance_of::<PyBytes>();
    match names.try_iter() {
        Ok(all) if !is_text => all.map(|name| parse(&name?, Pattern::parse)).collect(),
        _ => Ok(vec![parse(names, Pattern::parse)?]),
    }
}

#[pymethods]
impl Reader {
    #[new]
    #[pyo3(
        signature = (
            names, *, mode="all", wait="stream", reconnect=false, timeout=Some(TIME_TO_APPEAR),
            device=None, spin=ReaderOptions::default().spin.as_secs_f64(), framework=None
        ),
        text_signature = "(names, *, mode='all', wait='stream', reconnect=False, timeout=10.0, \
                          device=None, spin=50e-6, framework=None)"
    )]
    #[allow(clippy::too_many_arguments)]
    fn new(
        names: &Object,
        mode: &str,
        wait: &str,
        reconnect: bool,
        timeout: Option<f64>,
        device: Option<&Object>,
        spin: f64,
        framework: Option<&str>,
    ) -> PyResult<Self> {
        let (py, names) = (names.py(), patterns(names)?);
        if !matches!(wait, "stream" | "host") {
            Err(error!(InvalidArgument, r#"wait must be "stream" or "host", not {wait:?}"#))?;
        }
        if spin.is_nan() || spin < 0.0 {
            Err(error!(InvalidArgument, "spin must be 0 or more seconds, not {spin}"))?;
        }
        let target = Target::new(py, framework, None)?;
        let options = ReaderOptions {
            mode: ReaderOptions::mode(mode)?,
            host_wait: wait == "host",
            reconnect,
            device: device.map(|device| target.place(device)).transpose()?,
            spin: Duration::try_from_secs_f64(spin).unwrap_or(Duration::MAX),
        };
        let listed = names.iter().map(Pattern::to_string).collect::<Vec<_>>().join(", ");
        let core = Local::new(py.detach(|| channel::Reader::open(names, options, timeout))?);
        Ok(Self {
            core,
            target,
            description: format!("cudashare.Reader([{listed}], mode={mode:?})"),
        })
    }

    /// The next frame of any source, in fair turn.
    #[pyo3(signature = (timeout=None))]
    fn recv(&self, py: Python, timeout: Option<f64>) -> PyResult<Frame> {
        let frame = py.detach(|| self.core()?.recv(timeout, &self.target))?;
        Frame::new(py, *frame, self.target.framework)
    }

    /// The next frame of every source, by name, or those that came within `window` seconds of the
    /// first. An error consumes no frame.
    #[pyo3(signature = (timeout=None, *, window=None))]
    fn gather<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
        window: Option<f64>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let batch = PyDict::new(py);
        for frame in py.detach(|| self.core()?.gather(timeout, window, &self.target))? {
            let source = PyString::new(py, frame.completion.source.as_str());
            batch.set_item(source, Frame::new(py, frame, self.target.framework)?)?;
        }
        Ok(batch)
    }

    /// A descriptor for `select` or `poll`. It is readable while `recv` has something to give.
    fn fileno(&self, py: Python) -> Result<i32> {
        py.detach(|| self.core()?.fileno())
    }

    /// Leaves the writers. Frames that were received stay valid.
    fn close(&self, py: Python) {
        let _ = py.detach(|| self.core().map(channel::Reader::close));
    }

    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(&self, py: Python) -> PyResult<Frame> {
        match py.detach(|| self.core()?.recv(None, &self.target)) {
            Err(error) if error.kind == Kind::Closed => Err(PyStopIteration::new_err(())),
            frame => Frame::new(py, *frame?, self.target.framework),
        }
    }

    fn __aiter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __anext__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        streaming(slf.py())?.call_method1("next_frame", (slf,))
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, _details: &Bound<PyTuple>) {
        self.close(_details.py());
    }

    fn __repr__(&self) -> &str {
        &self.description
    }
}
