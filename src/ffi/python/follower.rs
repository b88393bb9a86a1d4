//! The steps of `Follower.update`. Python refreshes its own objects between them.

use pyo3::prelude::*;

use super::framework::{Framework, target};
use super::objects::{Object, parse};
use super::publishing::decode_meta;
use super::unpack::unpack;
use crate::frontend::{Follower, OpenOptions, Target};
use crate::os::daemon;
use crate::wire::Name;

#[pyclass(frozen, module = "cudashare._core")]
pub struct _Follower {
    core: Follower,
    target: Target<Framework>,
    #[pyo3(get)]
    name: String,
}

#[pymethods]
impl _Follower {
    #[new]
    fn new(name: &Object, copies: bool, framework: Option<&str>) -> PyResult<Self> {
        let (py, name) = (name.py(), parse(name, Name::parse)?);
        let (target, core) =
            (target(py, framework, None)?, py.detach(|| Follower::new(&name, copies))?);
        Ok(Self { core, target, name: name.as_str().into() })
    }

    /// The number of a version to take, or `None` at the timeout. The first raises then.
    fn next(&self, py: Python, timeout: Option<f64>, is_first: bool) -> PyResult<Option<u64>> {
        daemon::protect();
        let steps = self.core.steps()?;
        Ok(py.detach(|| {
            if is_first { steps.first(timeout).map(Some) } else { steps.next(timeout) }
        })?)
    }

    fn meta<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        decode_meta(py, &self.core.steps()?.meta())
    }

    fn switch(&self, py: Python) -> PyResult<bool> {
        Ok(py.detach(|| self.core.steps()?.switch(&self.target))?)
    }

    fn value<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let options = OpenOptions { is_quiet: true, ..OpenOptions::DEFAULT };
        unpack(py, py.detach(|| self.core.tensors(options, &self.target))?, self.target.format)
    }

    fn storages(&self) -> PyResult<usize> {
        Ok(self.core.steps()?.storages())
    }

    fn undo(&self, py: Python) -> PyResult<bool> {
        Ok(py.detach(|| self.core.steps()?.undo(&self.target))?)
    }

    /// In a forked child it does nothing, like `close`.
    fn end(&self, is_spent: bool) {
        let _ = self.core.steps().map(|steps| steps.end(is_spent));
    }

    fn close(&self) {
        let _ = self.core.steps().map(|steps| steps.close());
    }
}
