//! A Python object as a value to share.
#![allow(unsafe_code)]

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use super::array::Array;
use super::interface::Interface;
use super::streams::Choice;
use super::torch::Torch;
use super::{Object, adapters, dlpack};
use crate::cuda::{Place, Stream};
use crate::tensor::{LocalValue, Storage, refusal};
use crate::wire::{Dtype, Layout, MAX_DEPTH, MAX_MANIFEST, MAX_NODES, Node};

/// A Python object that is released at once, on whichever thread drops it.
pub struct Reference(Option<Py<PyAny>>);

impl Reference {
    pub fn new(object: Object) -> Box<Self> {
        Box::new(Self(Some(object.unbind())))
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        Python::try_attach(|_| drop(self.0.take()));
    }
}

/// `_adapters.Memory`.
#[derive(FromPyObject)]
struct Memory<'py> {
    owner: Object<'py>,
    address: usize,
    size: Option<usize>,
    device: i32,
    dtype: String,
    shape: Vec<i64>,
    strides: Vec<i64>,
    offset: i64,
    conjugate: bool,
    negative: bool,
    readonly: bool,
}

pub struct Packer<'py> {
    value: LocalValue,
    choice: Choice,
    /// The bytes in scalars so far.
    text: usize,
    /// Set where the caller only wants to look at the tensors, and orders no stream.
    leaves: Option<Vec<(Object<'py>, Storage)>>,
}

impl<'py> Packer<'py> {
    pub fn pack(x: &Object<'py>, choice: Choice) -> PyResult<(LocalValue, Choice)> {
        let mut packer = Self { value: LocalValue::default(), choice, text: 0, leaves: None };
        packer.add(x, 0).map(|()| (packer.value, packer.choice))
    }

    pub fn leaves(x: &Object<'py>) -> PyResult<Vec<(Object<'py>, Storage)>> {
        let mut packer = Self {
            value: LocalValue::default(),
            choice: Choice::Default,
            text: 0,
            leaves: Some(Vec::new()),
        };
        packer.add(x, 0).map(|()| packer.leaves.unwrap_or_default())
    }

    /// One tensor. With no `choice`, no stream is ordered.
    pub fn tensor(x: &Object<'py>, choice: Option<Choice>) -> PyResult<(Layout, Storage, Choice)> {
        let (value, leaves) = (LocalValue::default(), choice.is_none().then(Vec::new));
        let mut packer = Self { value, choice: choice.unwrap_or(Choice::Default), text: 0, leaves };
        let (layout, storage) = match packer.torch_tensor(x)? {
            Some(tensor) => tensor,
            None => packer.other_tensor(x)?,
        };
        Ok((layout, storage, packer.choice))
    }

    fn torch_tensor(&mut self, x: &Object<'py>) -> PyResult<Option<(Layout, Storage)>> {
        let Some(torch) = Torch::get() else { return Ok(None) };
        if !x.get_type().is_subclass(torch.tensor.bind(x.py()))? {
            return Ok(None);
        }
        let (layout, storage) = torch_tensor(torch, x)?;
        if storage.place() != Place::Host {
            self.choice = self.choice.or_torch();
        }
        Ok(Some((layout, storage)))
    }

    fn add(&mut self, x: &Object<'py>, level: usize) -> PyResult<()> {
        // These two stop a cycle or a huge tree early. The core checks the exact limits.
        if level > MAX_DEPTH {
            Err(refusal("a tree that contains itself, or is more than 32 levels deep,"))?;
        }
        if self.value.tree.nodes.len() == MAX_NODES {
            Err(refusal("a tree of more than 1,000,000 leaves"))?;
        }
        if let Some((layout, storage)) = self.torch_tensor(x)? {
            self.push(x, layout, storage);
        } else if let Some(node) = scalar(x)? {
            self.text += match &node {
                Node::Str(text) => text.len(),
                Node::Bytes(bytes) | Node::BigInt(bytes) => bytes.len(),
                _ => 0,
            };
            if self.text > MAX_MANIFEST {
                Err(refusal("a tree with more than 64 MiB of str and bytes"))?;
            }
            self.value.tree.nodes.push(node);
        } else if let Ok(dict) = x.cast::<PyDict>() {
            let items = dict.as_mapping().items()?;
            self.value.tree.nodes.push(Node::Dict(items.len() as u32));
            for item in items.to_tuple() {
                let (key, value) = item.extract()?;
                self.add(&key, level + 1)?;
                self.add(&value, level + 1)?;
            }
        } else if let Ok(list) = x.cast::<PyList>() {
            self.add_items(Node::List, &list.to_tuple(), level)?;
        } else if let Ok(tuple) = x.cast::<PyTuple>() {
            self.add_items(Node::Tuple, tuple, level)?;
        } else if let Some(torch) = Torch::get()
            && x.get_type().is_subclass(torch.module.bind(x.py()))?
        {
            self.add(&x.py().import("cudashare._modules")?.call_method1("state_of", (x,))?, level)?;
        } else {
            let (layout, storage) = self.other_tensor(x)?;
            self.push(x, layout, storage);
        }
        Ok(())
    }

    fn add_items(
        &mut self,
        node: fn(u32) -> Node,
        items: &Bound<'py, PyTuple>,
        level: usize,
    ) -> PyResult<()> {
        self.value.tree.nodes.push(node(items.len() as u32));
        items.iter().try_for_each(|item| self.add(&item, level + 1))
    }

    fn push(&mut self, x: &Object<'py>, layout: Layout, storage: Storage) {
        match &mut self.leaves {
            Some(leaves) => leaves.push((x.clone(), storage)),
            None => self.value.push_tensor(layout, storage),
        }
    }

    /// The stream that another framework's tensor must be ordered before, if any.
    fn stream(&mut self, place: Place) -> PyResult<Option<Stream>> {
        let Some(gpu) = place.gpu().filter(|_| self.leaves.is_none()) else { return Ok(None) };
        // A torch tensor later in the tree would make torch's stream the call's.
        if Torch::get().map(Torch::uses_cuda).transpose()? == Some(true) {
            self.choice = self.choice.or_torch();
        }
        Ok(Some(self.choice.pick(gpu)?))
    }

    fn other_tensor(&mut self, x: &Object<'py>) -> PyResult<(Layout, Storage)> {
        if let Ok(array) = x.cast::<Array>() {
            let (view, layout) = (array.get().view()?, array.get().layout.clone());
            self.stream(view.place)?;
            return Ok((layout, Storage::of(Arc::clone(view))));
        }
        if let Some(described) = described(x)? {
            return Ok(described);
        }
        match adapters(x.py())?.call_method1("interface", (x,))?.extract::<Option<Interface>>()? {
            Some(interface) => interface.import(x, |place| self.stream(place)),
            None => dlpack::import(x, |place| self.stream(place)),
        }
    }
}

fn scalar(x: &Object) -> PyResult<Option<Node>> {
    Ok(Some(if x.is_none() {
        Node::None
    } else if let Ok(flag) = x.cast::<PyBool>() {
        Node::Bool(flag.is_true())
    } else if x.is_instance_of::<PyInt>() {
        match x.extract() {
            Ok(small) => Node::Int(small),
            Err(_) => {
                let bytes = adapters(x.py())?.call_method1("int_to_bytes", (x,))?;
                Node::BigInt(bytes.cast::<PyBytes>()?.as_bytes().into())
            }
        }
    } else if let Ok(number) = x.cast::<PyFloat>() {
        Node::Float(number.value())
    } else if let Ok(text) = x.cast::<PyString>() {
        Node::Str(text.to_cow().map_err(|_| refusal("a str with a lone surrogate"))?.into())
    } else if let Ok(bytes) = x.cast::<PyBytes>() {
        Node::Bytes(bytes.as_bytes().into())
    } else {
        return Ok(None);
    }))
}

fn torch_tensor(torch: &Torch, x: &Object) -> PyResult<(Layout, Storage)> {
    let Some((shim, _)) = torch.direct else {
        return described(x)?.ok_or_else(|| refusal("this kind of tensor").into());
    };
    let tensor: usize = x.getattr(torch.cdata.bind(x.py()))?.extract()?;
    // SAFETY: `_cdata` is the address of the `TensorImpl` that `x` keeps alive.
    Ok(unsafe { shim.describe(tensor as _) }?)
}

/// Asks the adapters. `None` means that `x` has DLPack or `__cuda_array_interface__`.
fn described(x: &Object) -> PyResult<Option<(Layout, Storage)>> {
    let answer = adapters(x.py())?.call_method1("describe", (x,))?;
    if let Ok(what) = answer.cast::<PyString>() {
        Err(refusal(what))?;
    }
    let Some(memory) = answer.extract::<Option<Memory>>()? else { return Ok(None) };
    let Memory { owner, address, size, offset, conjugate, negative, .. } = memory;
    let dtype = Dtype::from_name(&memory.dtype)
        .ok_or_else(|| refusal(format_args!("a tensor of dtype {}", memory.dtype)))?;
    let mut layout = Layout {
        offset,
        conjugate,
        negative,
        ..Layout::new(dtype, &memory.shape, Some(&memory.strides))
    };
    let range = match size {
        Some(size) => address..address + size,
        None => layout.fit_storage(address).map_err(refusal)?,
    };
    // SAFETY: the framework describes memory that `owner` keeps alive.
    let storage =
        unsafe { Storage::new(Place::from_ordinal(memory.device)?, range, Reference::new(owner)) };
    Ok(Some((layout, storage.readonly(memory.readonly))))
}
