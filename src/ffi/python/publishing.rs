//! What is behind `publish`: a value's way out, and a snapshot that Python fills.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::framework::{Framework, target};
use super::objects::{Object, adapters, parse};
use super::pack::{builder, is_module, pack, pack_into, pack_to_convert, state_of};
use super::repeat::recognise;
use super::torch::Torch;
use super::types::flatten;
use super::unpack::{unpack, unpack_as};
use crate::cuda::Place;
use crate::frontend::{
    BlankSnapshot, Conversion, Float, PublishOptions, ShareOptions, StreamChoice, last_recipe,
};
use crate::os::{Local, Mutex};
use crate::tensor::{Opened, refusal};
use crate::wire::{Dtype, EncodedMeta, Few, Layout, Name, Node};

fn encode_meta(meta: Option<&Object>) -> PyResult<EncodedMeta> {
    let Some(meta) = meta else { return Ok(EncodedMeta::default()) };
    Ok(EncodedMeta::new(&pack(meta, None)?.into_meta())?)
}

pub fn decode_meta<'py>(py: Python<'py>, meta: &EncodedMeta) -> PyResult<Object<'py>> {
    let Some(tree) = meta.decode()? else { return Ok(py.None().into_bound(py)) };
    unpack_as(py, Opened { tree, views: Few::new() }, Framework::Other("dlpack"), false)
}

/// The name of a `dtype` argument of `publish`.
#[pyfunction]
pub fn _float_name(dtype: &Object) -> PyResult<String> {
    Ok(float(dtype)?.dtype().to_string())
}

fn float(dtype: &Object) -> PyResult<Float> {
    let name: String = adapters(dtype.py())?.call_method1("dtype_name", (dtype,))?.extract()?;
    Ok(Float::parse(&name)
        .map_err(|why| error!(InvalidArgument, "dtype is {name:?}, and {why}"))?)
}

#[pyfunction]
pub fn _publish(
    name: &Object,
    x: &Object,
    switches: (Option<bool>, bool, bool),
    stream: Option<&Object>,
    dtype: Option<&Object>,
    meta: Option<&Object>,
) -> PyResult<u64> {
    let (name, meta) = (parse(name, Name::parse)?, encode_meta(meta)?);
    let ((copy, readonly, keep), to, py) = (switches, dtype.map(float).transpose()?, x.py());
    let mut options = PublishOptions { meta, conversion: None, keep };
    // A conversion has to see the module, to know its buffers.
    let is_module = to.is_none() && is_module(x)? && flatten(x)?.is_none();
    let x = &if is_module { state_of(x)? } else { x.clone() };
    if let Some(torch) = Torch::get().filter(|_| copy.unwrap_or(keep || to.is_some()))
        && let Some(recipe) = last_recipe(&name)
        && let Some(sources) = recognise(torch, x, &recipe, to)
    {
        let (value, known) = (builder(stream)?, (recipe, Box::new(sources) as _));
        // SAFETY: `recognise` has tested each of them.
        let publish = || unsafe {
            value.publish_again(&name, known, (readonly, options), &StreamChoice::Torch(torch))
        };
        return Ok(py.detach(publish)?);
    }
    let value = match to {
        None => pack(x, stream)?,
        Some(to) => {
            let (value, exempt) = pack_to_convert(x, stream)?;
            options.conversion = Some(Conversion { to, exempt });
            value
        }
    };
    let sharing = ShareOptions { copy, readonly, ..ShareOptions::DEFAULT };
    Ok(py.detach(|| value.publish_with(&name, (sharing, options)))?)
}

/// A tensor's storage, dtype, shape, strides and offset.
type Blank = (u32, String, Vec<i64>, Vec<i64>, i64);

/// A snapshot of a dict, whose tensors its caller writes.
#[pyclass(frozen, module = "cudashare._core")]
pub struct _Snapshot(Mutex<Option<Local<BlankSnapshot>>>);

#[pymethods]
impl _Snapshot {
    /// Returns one, and its dict. Each item is a key with a tensor's layout, or with `None` and
    /// another value. `devices` are the storages' ordinals.
    #[staticmethod]
    fn begin<'py>(
        name: &Object<'py>,
        items: Vec<(Object<'py>, Option<Blank>, Object<'py>)>,
        devices: Vec<i32>,
        readonly: bool,
        keep: bool,
        meta: Option<&Object<'py>>,
    ) -> PyResult<(Self, Object<'py>)> {
        let (py, name, meta) = (name.py(), parse(name, Name::parse)?, encode_meta(meta)?);
        let (mut value, target) = (builder(None)?, target(py, Some("torch"), None)?);
        value.begin(Node::Dict, items.len())?;
        for (key, blank, other) in items {
            value = pack_into(value, &key)?;
            let Some((storage, dtype, shape, strides, offset)) = blank else {
                value = pack_into(value, &other)?;
                continue;
            };
            let dtype = Dtype::from_name(&dtype)
                .ok_or_else(|| refusal(format_args!("a tensor of dtype {dtype}")))?;
            value.blank(Layout {
                storage,
                offset,
                ..Layout::new(dtype, &shape, Some(&strides))
            })?;
        }
        let options = (readonly, PublishOptions { meta, conversion: None, keep });
        let (snapshot, tensors) = py.detach(|| {
            let places =
                devices.into_iter().map(Place::from_ordinal).collect::<Result<Vec<_>, _>>()?;
            value.into_snapshot((&name, &places), options, &target)
        })?;
        Ok((Self(Mutex::new(Some(Local::new(snapshot)))), unpack(py, tensors, target.format)?))
    }

    /// Returns its version. The writes are finished.
    fn publish(&self, py: Python) -> PyResult<u64> {
        let snapshot =
            self.0.lock().take().ok_or_else(|| error!(Closed, "this snapshot has ended"))?;
        Ok(py.detach(|| snapshot.into_inner("snapshot")?.publish())?)
    }

    fn discard(&self) {
        self.0.lock().take();
    }
}
