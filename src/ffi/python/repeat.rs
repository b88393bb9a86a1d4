//! Recognises the dict of a name's last snapshot, with hardly an allocation.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::objects::Object;
use super::pack::entries;
use super::torch::Torch;
use crate::frontend::{Float, Recipe};
use crate::os::room;
use crate::tensor::View;
use crate::torch::{Described, TorchStorage};

/// The storages of `x`, if each key, layout and address is the recipe's, and none is our view.
pub fn recognise(
    torch: &Torch,
    x: &Object,
    recipe: &Recipe,
    to: Option<Float>,
) -> Option<Vec<TorchStorage>> {
    let ((shim, _), dict) = (torch.direct?, x.cast_exact::<PyDict>().ok()?);
    let (keys, values) =
        entries(dict).ok().filter(|(keys, _)| recipe.is_of_dict(keys.len(), to))?;
    let mut storages = room::list(keys.len()).ok()?;
    for (at, (key, value)) in keys.iter().zip(values.iter()).enumerate() {
        let key = key.cast_exact::<PyString>().ok()?.encode_utf8().ok()?;
        torch.is_plain(&value).then_some(())?;
        let tensor: usize = value.getattr(torch.cdata.bind(x.py())).ok()?.extract().ok()?;
        // SAFETY: `_cdata` is the address of the `TensorImpl` that `value` keeps alive.
        let Described { layout, place, range, storage, view, .. } =
            unsafe { shim.inspect(tensor as _) }.ok()?;
        let is_view = view.is_some() || View::to_share(&range).is_some();
        (!is_view && recipe.has_item(at, key.as_bytes(), layout, (place, range))).then_some(())?;
        storages.push(storage);
    }
    Some(storages)
}
