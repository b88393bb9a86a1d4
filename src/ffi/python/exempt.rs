//! Which tensors `publish(dtype=...)` leaves as they are. `cudashare._models.conversion` decides.

use std::collections::BTreeMap;

use pyo3::prelude::*;

use super::objects::Object;

pub struct Exemptions<'py> {
    rules: Bound<'py, PyModule>,
    /// Whether a plain dict may have some, which costs a call to find out.
    asks_of_dicts: bool,
    /// By their addresses, which no other object takes while they are here.
    objects: BTreeMap<usize, Object<'py>>,
    /// The numbers of the tensors so far, in order.
    pub tensors: Vec<usize>,
}

impl<'py> Exemptions<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let rules = py.import("cudashare._models.conversion")?;
        let asks_of_dicts = rules.call_method0("may_be_in_dicts")?.extract()?;
        Ok(Self { rules, asks_of_dicts, objects: BTreeMap::new(), tensors: Vec::new() })
    }

    /// Notes what the rule of that name finds in `x`.
    pub fn ask(&mut self, rule: &str, x: &Object<'py>) -> PyResult<()> {
        let found: Vec<Object> = self.rules.call_method1(rule, (x,))?.extract()?;
        self.objects.extend(found.into_iter().map(|it| (it.as_ptr() as usize, it)));
        Ok(())
    }

    pub fn ask_of_dict(&mut self, x: &Object<'py>) -> PyResult<()> {
        if self.asks_of_dicts { self.ask("in_dict", x) } else { Ok(()) }
    }

    /// Those are the numbers of the tensors in `x`.
    pub fn passed(&mut self, x: &Object, tensors: std::ops::Range<usize>) {
        if self.objects.contains_key(&(x.as_ptr() as usize)) {
            let inner = self.tensors.partition_point(|&number| number < tensors.start);
            self.tensors.splice(inner.., tensors);
        }
    }
}
