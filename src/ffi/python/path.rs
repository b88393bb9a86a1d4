//! Where in a tree a refused object lies.

use pyo3::prelude::*;
use pyo3::types::PyString;

use super::objects::Object;

const MAX_KEY: usize = 60;

/// The steps from the refused object up to the root, gathered as the error unwinds.
#[derive(Default)]
pub struct TreePath(Vec<String>);

impl TreePath {
    #[cold]
    pub fn index(&mut self, index: usize) {
        self.0.push(format!("[{index}]"));
    }

    #[cold]
    pub fn key(&mut self, key: &Object, is_field: bool) {
        let text = key.cast::<PyString>().map(|text| text.to_string_lossy());
        let is_name = |text: &str| text.chars().all(|c| c.is_alphanumeric() || c == '_');
        let short = |text: &str| text.chars().take(MAX_KEY).collect::<String>();
        self.0.push(match text {
            Ok(text) if is_field && is_name(&text) => format!(".{}", short(&text)),
            Ok(text) => format!("[{:?}]", short(&text)),
            Err(_) => format!("[{}]", short(&format!("{key:?}")).replace(char::is_control, " ")),
        });
    }

    /// Puts the path before a refusal's message. Other errors stay as they are.
    #[cold]
    pub fn explain(&self, py: Python, error: PyErr) -> PyErr {
        let class = py.import("cudashare.errors").and_then(|it| it.getattr("NotShareableError"));
        if self.0.is_empty() || !class.is_ok_and(|class| error.get_type(py).is(&class)) {
            return error;
        }
        let path: String = self.0.iter().rev().map(String::as_str).collect();
        error!(NotShareable, "at x{path}: {}", error.value(py)).into()
    }
}
