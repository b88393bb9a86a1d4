//! What workers that attach to published weights call.

use pyo3::prelude::*;

use super::pack::Packer;
use super::{Object, parse};
use crate::share;
use crate::wire::Name;

/// Waits until a version of the name above `after` is published, and returns that version.
#[pyfunction]
#[pyo3(signature = (name, *, after=0, timeout=None))]
pub fn wait_published(name: &Object, after: i64, timeout: Option<f64>) -> PyResult<u64> {
    let parsed = parse(name, Name::parse)?;
    Ok(name.py().detach(|| share::wait_published(&parsed, after, timeout))?)
}

/// Whether a tensor of `x` lies in memory that is mapped read-only.
#[pyfunction]
pub fn _is_readonly(x: &Object) -> PyResult<bool> {
    let leaves = Packer::leaves(x)?;
    Ok(leaves.iter().flat_map(|(_, storage)| storage.views()).any(|view| view.is_readonly()))
}
