//! What `SharedStream` calls. Python only switches the frameworks' current streams.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::framework::Target;
use super::streams::Choice;
use super::{Object, parse};
use crate::Result;
use crate::cuda::{self, Gpu, Place, Stream};
use crate::manifest::{Few, Name};
use crate::os::{Local, Patience, PerProcess};
use crate::stream::Member;

#[pyclass(frozen, module = "cudashare._core")]
pub struct _Member {
    member: Local<Arc<Member>>,
    #[pyo3(get)]
    name: String,
    place: Option<Place>,
    timeout: Option<f64>,
}

/// The GPU, and the frameworks' current streams there. With none, the legacy stream is current.
fn streams(ordinal: Option<i32>, outer: &[usize]) -> Result<(Option<&'static Gpu>, Few<Stream>)> {
    let Some(gpu) = ordinal.map(Gpu::by_ordinal).transpose()? else {
        return Ok((None, Few::new()));
    };
    let handles = if outer.is_empty() { &[0] } else { outer };
    let streams = handles.iter().map(|&handle| Choice::Given { handle, ordinal }.pick(gpu));
    Ok((Some(gpu), streams.collect::<Result<_>>()?))
}

#[pymethods]
impl _Member {
    /// `device` may be a GPU's UUID, as the getter gives it.
    #[new]
    fn new(name: &Object, device: Option<&Object>, timeout: Option<f64>) -> PyResult<Self> {
        let (py, name) = (name.py(), parse(name, Name::parse)?);
        Patience::seconds("timeout", timeout)?;
        let place = |device: &Object| match device.extract::<&[u8]>().map(<[u8; 16]>::try_from) {
            Ok(Ok(uuid)) => Ok(Place::Gpu(Gpu::by_uuid(&uuid)?)),
            _ => Target::new(py, None, None)?.place(device),
        };
        let (place, text) = (device.map(place).transpose()?, name.as_str().into());
        let member = Local::new(py.detach(|| Member::join(name))?);
        Ok(Self { member, name: text, place, timeout })
    }

    /// The device in a form that means the same in every process.
    #[getter]
    fn device<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        match self.place {
            Some(Place::Gpu(gpu)) => Ok(PyBytes::new(py, &gpu.uuid).into_any()),
            other => other.map(|_| "cpu").into_bound_py_any(py),
        }
    }

    /// The GPU for a block: the chosen one, else a framework's `current` one, else the thread's.
    fn ordinal(&self, py: Python, current: Option<i32>) -> Result<Option<i32>> {
        static NO_GPU: PerProcess<bool> = PerProcess::new();
        match (self.place, current) {
            (Some(place), _) => Ok(place.gpu().map(|gpu| gpu.ordinal)),
            (None, Some(_)) => Ok(current),
            (None, None) => py.detach(|| match *NO_GPU.get_or(cuda::is_absent) {
                true => Ok(None),
                false => Gpu::current().map(|gpu| Some(gpu.ordinal)),
            }),
        }
    }

    /// Returns the block's stream and its GPU.
    fn enter(
        &self,
        py: Python,
        ordinal: Option<i32>,
        outer: Vec<usize>,
    ) -> Result<Option<(usize, i32)>> {
        let ((gpu, outer), member) = (streams(ordinal, &outer)?, self.member.get("stream")?);
        let stream = py.detach(|| member.enter(gpu, &outer, self.timeout))?;
        Ok(stream.map(|stream| (stream.handle(), stream.gpu.ordinal)))
    }

    fn leave(&self, py: Python, ordinal: Option<i32>, outer: Vec<usize>) -> Result<()> {
        // A child that was forked inside a block is not in it.
        let Ok(member) = self.member.get("stream") else { return Ok(()) };
        py.detach(|| member.leave(&streams(ordinal, &outer)?.1))
    }

    fn synchronize(&self, py: Python, timeout: Option<f64>) -> Result<()> {
        py.detach(|| self.member.get("stream")?.synchronize(timeout))
    }
}
