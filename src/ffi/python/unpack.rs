//! An opened value as Python objects.
#![allow(unsafe_code)]

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};

use super::array::Array;
use super::framework::Framework;
use super::torch::Torch;
use super::{Object, adapters, dlpack};
use crate::manifest::{Dtype, Few, Layout, Node, Tree};
use crate::share::{Handle, Opened};

pub fn unpack(
    py: Python<'_>,
    Opened { tree, views }: Opened,
    framework: Framework,
) -> PyResult<Object<'_>> {
    match framework {
        Framework::Torch(&Torch { direct: Some((shim, wrap)), .. }) => {
            let storages = views.into_iter().map(|view| shim.storage(view));
            let storages = storages.collect::<Result<Few<_>, _>>()?;
            // SAFETY: we hold the GIL, and `THPVariable_Wrap` returns a new reference or null.
            build(py, tree, |layout| unsafe {
                let tensor =
                    shim.python_tensor(&storages[layout.storage as usize], &layout, wrap as _)?;
                Bound::from_owned_ptr_or_err(py, tensor.cast())
            })
        }
        Framework::Torch(_) => {
            let torch = py.import("cudashare._torch")?;
            let storage = |view: Handle| {
                let bytes = Layout::new(Dtype::BYTE, &[view.range.len() as i64], None);
                torch.call_method1("storage", (dlpack::export(py, &view, &bytes, false)?,))
            };
            let storages = views.into_iter().map(storage).collect::<PyResult<Few<_>>>()?;
            build(
                py,
                tree,
                |Layout { storage, dtype, shape, strides, offset, conjugate, negative }| {
                    let (storage, dtype) = (&storages[storage as usize], dtype.name());
                    let view =
                        (storage, dtype, &shape[..], &strides[..], offset, conjugate, negative);
                    torch.call_method1("view", view)
                },
            )
        }
        Framework::Other(name) => build(py, tree, |layout| {
            let array = Array::new(views[layout.storage as usize].clone(), layout);
            adapters(py)?.call_method1("convert", (array, name))
        }),
    }
}

fn build<'py>(
    py: Python<'py>,
    Tree { nodes, tensors }: Tree,
    mut tensor: impl FnMut(Layout) -> PyResult<Object<'py>>,
) -> PyResult<Object<'py>> {
    let mut tensors = tensors.into_iter();
    let mut next_tensor = || tensor(tensors.next().expect("the tree is checked"));
    item(py, &mut nodes.into_iter(), &mut next_tensor)
}

fn item<'py>(
    py: Python<'py>,
    nodes: &mut impl Iterator<Item = Node>,
    tensor: &mut impl FnMut() -> PyResult<Object<'py>>,
) -> PyResult<Object<'py>> {
    let node = nodes.next().expect("the tree is checked");
    let mut items =
        |count| (0..count).map(|_| item(py, nodes, tensor)).collect::<PyResult<Vec<_>>>();
    match node {
        Node::Tensor => tensor(),
        Node::None => Ok(py.None().into_bound(py)),
        Node::Bool(flag) => flag.into_bound_py_any(py),
        Node::Int(number) => number.into_bound_py_any(py),
        Node::BigInt(bytes) => {
            adapters(py)?.call_method1("int_from_bytes", (PyBytes::new(py, &bytes),))
        }
        Node::Float(number) => number.into_bound_py_any(py),
        Node::Str(text) => text.into_bound_py_any(py),
        Node::Bytes(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Node::List(count) => Ok(PyList::new(py, items(count)?)?.into_any()),
        Node::Tuple(count) => Ok(PyTuple::new(py, items(count)?)?.into_any()),
        Node::Dict(count) => {
            let dict = PyDict::new(py);
            for [key, value] in items(2 * count)?.as_chunks().0 {
                dict.set_item(key, value)?;
            }
            Ok(dict.into_any())
        }
    }
}
