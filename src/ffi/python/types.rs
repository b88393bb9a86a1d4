//! The way to `cudashare._types`, which turns objects into plain parts and back.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::objects::Object;
use crate::wire::Tags;

/// `flatten` and `rebuild`. Importing the package sets them, so no call waits for another's import.
static FUNCTIONS: OnceLock<[Py<PyAny>; 2]> = OnceLock::new();

#[pyfunction]
pub fn _use_types(flatten: Py<PyAny>, rebuild: Py<PyAny>) {
    FUNCTIONS.get_or_init(|| [flatten, rebuild]);
}

fn functions() -> crate::Result<&'static [Py<PyAny>; 2]> {
    FUNCTIONS.get().ok_or_else(|| error!(Unsupported, "cudashare has not finished its import"))
}

/// Its tag, its parts, and whether those are its fields.
pub type Flattened<'py> = (Option<Bound<'py, PyString>>, Object<'py>, bool);

pub fn flatten<'py>(x: &Object<'py>) -> PyResult<Option<Flattened<'py>>> {
    functions()?[0].bind(x.py()).call1((x,))?.extract()
}

/// Turns the nodes of one tree into objects, from its leaves up.
pub struct Rebuilder<'py> {
    tags: Box<Tags>,
    texts: Vec<Bound<'py, PyString>>,
    /// Whether its tensors are torch's, and the reader's `types`.
    options: (bool, bool),
    /// The last node, in pre-order, that has stayed plain.
    lost: Option<u32>,
}

impl<'py> Rebuilder<'py> {
    pub fn new(py: Python<'py>, tags: Box<Tags>, options: (bool, bool)) -> PyResult<Self> {
        let texts = tags.texts.iter().map(|text| PyString::from_bytes(py, text.0.as_bytes()));
        Ok(Self { texts: texts.collect::<PyResult<_>>()?, tags, options, lost: None })
    }

    pub fn finish(&mut self, node: u32, mut value: Object<'py>) -> PyResult<Object<'py>> {
        let all = &self.tags.nodes;
        let own = all.partition_point(|tag| tag.0 < node)..all.partition_point(|tag| tag.0 <= node);
        for &(_, text) in all[own].iter().rev() {
            // Of the nodes that are finished, only its own parts come after it.
            let (is_intact, (is_torch, types)) = (self.lost < Some(node), self.options);
            let arguments = (&self.texts[text as usize], &value, is_intact, is_torch, types);
            let (made, is_whole): (Object, bool) =
                functions()?[1].bind(value.py()).call1(arguments)?.extract()?;
            (value, self.lost) = (made, self.lost.max((!is_whole).then_some(node)));
        }
        Ok(value)
    }
}
