//! `Writer`, `Loan` and `Reader`.

use std::time::Duration;

use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};

use super::frame::Frame;
use super::framework::{Framework, place, target};
use super::objects::{Object, layout, parse};
use super::pack::{pack, pack_into};
use super::streams::given;
use super::torch::Torch;
use super::unpack::unpack;
use crate::Result;
use crate::frontend::{self, ReaderOptions, TIME_TO_APPEAR, Target, ValueBuilder};
use crate::os::{Mutex, daemon, step};
use crate::wire::{Label, Name, Pattern};

fn label(meta: Option<&Object>, timestamp_ns: Option<i64>) -> PyResult<Label> {
    let meta = meta.map(|meta| pack(meta, None)).transpose()?;
    Ok(Label::new(timestamp_ns, meta.map(ValueBuilder::into_meta))?)
}

/// Sends frames to any number of readers, through a ring of `depth` frames.
///
/// A name has one live writer. `device` puts frames there; by default they stay where they are.
#[pyclass(frozen, weakref, module = "cudashare")]
pub struct Writer(frontend::Writer);

impl Drop for Writer {
    fn drop(&mut self) {
        Python::try_attach(|py| py.detach(|| self.0.end()));
    }
}

#[pymethods]
impl Writer {
    #[new]
    #[pyo3(
        signature = (name, *, depth=frontend::DEFAULT_DEPTH, device=None),
        text_signature = "(name, *, depth=4, device=None)"
    )]
    fn new(name: &Object, depth: i64, device: Option<&Object>) -> PyResult<Self> {
        let (py, name) = (name.py(), parse(name, Name::parse)?);
        let device = place(&target(py, None, None)?, device)?;
        Ok(Self(py.detach(|| frontend::Writer::open(name, depth, device))?))
    }

    #[getter]
    fn name(&self) -> Result<&str> {
        Ok(self.0.core()?.0.name.as_str())
    }

    #[getter]
    fn depth(&self) -> Result<usize> {
        Ok(self.0.core()?.0.page.depth())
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
        let builder = self.0.builder(stream.map(given).transpose()?, Torch::runtime())?;
        let (frame, label) = (pack_into(builder, x)?, label(meta, timestamp_ns)?);
        Ok(x.py().detach(|| self.0.send(frame, label, timeout))?)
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
        let (py, writer) = (shape.py(), &slf.get().0);
        let (layout, target) = (layout(shape, dtype, None)?, target(py, framework, None)?);
        let place = place(&target, device)?;
        let (loan, opened) = py.detach(|| writer.loan(layout, place, timeout, &target))?;
        let slot = Some(unpack(py, opened, target.format)?.unbind());
        let state = Mutex::new(LoanState { slot, loan: Some(loan), seq: None });
        Ok(Loan { state, meta, timestamp_ns, _writer: slf.clone().unbind() })
    }

    /// Waits until there are `n` readers, and returns how many there are. Raises TimeoutError.
    #[pyo3(signature = (n=1, timeout=None))]
    fn wait_for_readers(&self, py: Python, n: i64, timeout: Option<f64>) -> Result<usize> {
        py.detach(|| self.0.core()?.wait_for_readers(n, timeout))
    }

    /// Frees the name, and waits until the last frames are finished. Readers drain, and then end.
    fn close(&self, py: Python) -> Result<()> {
        py.detach(|| self.0.close())
    }

    /// Like `close`, and readers get PeerDiedError with that text after the last frame.
    ///
    /// An exception that leaves the `with` block, or ends the process, does the same.
    fn fail(&self, py: Python, text: &str) -> Result<()> {
        py.detach(|| self.0.fail(text))
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*details))]
    fn __exit__(&self, details: &Bound<PyTuple>) -> PyResult<()> {
        daemon::protect();
        let (py, error) = (details.py(), details.get_item(1).ok());
        let describe = |error| py.import("cudashare._exit")?.call_method1("failure", (error,));
        let why = error.filter(|error| !error.is_none()).map(describe).transpose()?;
        match why.map(|why| why.extract::<Option<String>>()).transpose()?.flatten() {
            Some(why) => Ok(self.fail(py, &why)?),
            None => Ok(self.close(py)?),
        }
    }

    fn __repr__(&self) -> Result<String> {
        Ok(format!("cudashare.Writer({}, depth={})", self.0.core()?.0.name, self.depth()?))
    }
}

struct LoanState {
    slot: Option<Py<PyAny>>,
    loan: Option<frontend::Loan>,
    seq: Option<u64>,
}

/// What `Writer.loan` returns: a context manager that gives the slot.
#[pyclass(frozen, module = "cudashare")]
pub struct Loan {
    state: Mutex<LoanState>,
    meta: Option<Py<PyAny>>,
    timestamp_ns: Option<i64>,
    _writer: Py<Writer>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        daemon::protect();
    }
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
        let label = label(self.meta.as_ref().map(|meta| meta.bind(py)), self.timestamp_ns)?;
        let seq = py.detach(|| loan.send(label))?;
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
    core: frontend::Reader,
    target: Target<Framework>,
    types: bool,
    description: String,
}

fn patterns(names: &Object) -> PyResult<Vec<Pattern>> {
    daemon::protect();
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
            device=None, spin=ReaderOptions::default().spin.as_secs_f64(), framework=None,
            types=false
        ),
        text_signature = "(names, *, mode='all', wait='stream', reconnect=False, timeout=10.0, \
                          device=None, spin=50e-6, framework=None, types=False)"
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
        types: bool,
    ) -> PyResult<Self> {
        let (py, names) = (names.py(), patterns(names)?);
        if !matches!(wait, "stream" | "host") {
            Err(error!(InvalidArgument, r#"wait must be "stream" or "host", not {wait:?}"#))?;
        }
        if spin.is_nan() || spin < 0.0 {
            Err(error!(InvalidArgument, "spin must be 0 or more seconds, not {spin}"))?;
        }
        let target = target(py, framework, None)?;
        let options = ReaderOptions {
            mode: ReaderOptions::mode(mode)?,
            host_wait: wait == "host",
            reconnect,
            device: place(&target, device)?,
            spin: Duration::try_from_secs_f64(spin).unwrap_or(Duration::MAX),
        };
        let listed = names.iter().map(Pattern::to_string).collect::<Vec<_>>().join(", ");
        let description = format!("cudashare.Reader([{listed}], mode={mode:?})");
        let core = py.detach(|| frontend::Reader::open(names, options, timeout))?;
        Ok(Self { core, target, types, description })
    }

    /// The next frame of any source, in fair turn.
    #[pyo3(signature = (timeout=None))]
    fn recv(&self, py: Python, timeout: Option<f64>) -> PyResult<Frame> {
        let frame = py.detach(|| self.core.recv(timeout, &self.target))?;
        Frame::new(py, *frame, (self.target.format, self.types))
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
        for frame in py.detach(|| self.core.gather(timeout, window, &self.target))? {
            let source = PyString::new(py, frame.completion.source.as_str());
            batch.set_item(source, Frame::new(py, frame, (self.target.format, self.types))?)?;
        }
        Ok(batch)
    }

    /// A descriptor for `select` or `poll`. It is readable while `recv` has something to give.
    fn fileno(&self, py: Python) -> Result<i32> {
        py.detach(|| self.core.fileno())
    }

    /// Leaves the writers. Frames that were received stay valid.
    fn close(&self, py: Python) {
        py.detach(|| self.core.close());
    }

    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(&self, py: Python) -> PyResult<Frame> {
        let frame = py.detach(|| self.core.next(&self.target));
        Frame::new(
            py,
            *frame.ok_or_else(|| PyStopIteration::new_err(()))??,
            (self.target.format, self.types),
        )
    }

    fn __aiter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __anext__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        daemon::protect();
        slf.py().import("cudashare._streaming")?.call_method1("next_frame", (slf,))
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
