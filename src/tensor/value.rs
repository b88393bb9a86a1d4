//! Values on their way between a framework and the core.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use super::{Numbering, View, ViewHandle};
use crate::cuda::{Gpu, Place, Stream};
use crate::lease::KeepAlive;
use crate::wire::{Few, Layout, Node, Tree};
use crate::{Error, Result};

/// Picks the stream on which a call is ordered, for each GPU that it touches.
pub type PickStream<'a> = &'a (dyn Fn(&'static Gpu) -> Result<Stream> + Sync);

/// The framework that a value is opened in.
pub trait Receiver: Sync {
    /// Refuses what the framework could not represent.
    fn accept(&self, tree: &Tree, on_gpu: &dyn Fn(&Layout) -> bool) -> Result<()>;

    /// Readies the framework for a GPU, and picks the stream there.
    fn stream(&self, gpu: &'static Gpu) -> Result<Stream>;

    fn current_gpu(&self) -> Result<&'static Gpu> {
        Gpu::current()
    }

    /// The GPU whose stream it picks for memory on that one. It may refuse the memory.
    fn user(&self, gpu: &'static Gpu) -> Result<&'static Gpu> {
        Ok(gpu)
    }

    /// The streams of the shared streams' blocks that this thread is in.
    fn blocks(&self) -> Vec<Stream> {
        Vec::new()
    }
}

/// A framework's bytes.
pub struct Storage {
    pub place: Place,
    pub range: Range<usize>,
    pub keep_alives: Few<KeepAlive>,
    /// Set where the framework knows that the bytes are a view of ours.
    pub view: Option<Arc<View>>,
    /// They are a view of the process that this one was forked from.
    pub is_inherited: bool,
    /// The framework says that they must not be written.
    readonly: bool,
}

impl Storage {
    /// # Safety
    /// The range is readable memory of that place for as long as `keep_alive` lives.
    #[allow(unsafe_code)]
    pub unsafe fn new(place: Place, range: Range<usize>, keep_alive: KeepAlive) -> Self {
        Self {
            place,
            range,
            keep_alives: [keep_alive].into(),
            view: None,
            is_inherited: false,
            readonly: false,
        }
    }

    pub fn of(view: Arc<View>) -> Self {
        // The export keeps a view's claim where it has one, and else the view itself.
        let itself = view.backing.is_none().then(|| Box::new(Arc::clone(&view)) as KeepAlive);
        let (place, range, keep_alives) =
            (view.place, view.range.clone(), itself.into_iter().collect());
        Self { place, range, keep_alives, view: Some(view), is_inherited: false, readonly: false }
    }

    pub fn readonly(self, readonly: bool) -> Self {
        Self { readonly, ..self }
    }

    pub fn is_writable(&self) -> bool {
        !self.readonly && !self.views().iter().any(|view| view.is_readonly())
    }

    /// The views of ours that these bytes belong to. An address alone can match several, since
    /// the same memory may have been opened more than once.
    pub fn views(&self) -> Few<Arc<View>> {
        match &self.view {
            Some(view) => [Arc::clone(view)].into(),
            None => View::covering(&self.range),
        }
    }
}

/// A tensor or a tree to share.
#[derive(Default)]
pub struct LocalValue {
    pub tree: Tree,
    pub storages: Few<Storage>,
    /// Storages by ordinal and range.
    known: Numbering<(i32, usize, usize)>,
}

impl LocalValue {
    pub fn single(layout: Layout, storage: Storage) -> Self {
        let mut value = Self::default();
        value.push_tensor(layout, storage);
        value
    }

    /// Its parts, once the tree is known to be whole, within its limits and within its storages.
    pub fn checked(self) -> Result<(Tree, Few<Storage>)> {
        let size = |index| self.storages.get(index).map(|s: &Storage| s.range.len() as u64);
        self.tree
            .check(size)
            .map_err(|why| error!(NotShareable, "this value cannot be shared: {why}"))?;
        Ok((self.tree, self.storages))
    }

    /// Appends a tensor to the tree. Tensors of one storage get one number for it.
    pub fn push_tensor(&mut self, mut layout: Layout, storage: Storage) {
        let key = (storage.place.ordinal(), storage.range.start, storage.range.end);
        layout.storage = self.known.number(key, || ());
        match self.storages.get_mut(layout.storage as usize) {
            None => self.storages.push(storage),
            // Equal addresses do not say which of the two owns the memory, so both are kept.
            Some(first) => {
                first.keep_alives.extend(storage.keep_alives);
                match (&first.view, storage.view) {
                    (None, view) => first.view = view,
                    (Some(kept), Some(view)) if !Arc::ptr_eq(kept, &view) => {
                        first.keep_alives.push(Box::new(view))
                    }
                    _ => {}
                }
            }
        }
        self.tree.nodes.push(Node::Tensor);
        self.tree.tensors.push(layout);
    }
}

/// A checked tree, with a view for each of its storages.
pub struct Opened {
    pub tree: Tree,
    pub views: Few<ViewHandle>,
}

/// `what` is a phrase such as "a sparse tensor".
pub fn refusal(what: impl Display) -> Error {
    error!(
        NotShareable,
        "{what} cannot be shared. Share CPU or CUDA tensors of an ordinary dtype, alone or in \
         containers with scalars, str and bytes. In Python, cudashare.register describes another \
         class, and cudashare.dumps pickles any object."
    )
}
