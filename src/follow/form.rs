//! What a snapshot consists of, and whether another can take its place.

use std::collections::BTreeMap;

use crate::Result;
use crate::cuda::{Uuid, spell_uuid};
use crate::memory::HEAD_ROOM;
use crate::wire::{Contents, Dims, Dtype, Layout, Manifest, ManifestHead, Node, Types};

const MAX_SHOWN: usize = 5;

/// A GPU, or the CPU.
pub type Home = Option<Uuid>;

/// A tensor, with no more than must stay the same.
#[derive(PartialEq)]
struct FormTensor {
    dtype: Dtype,
    shape: Dims,
    /// 0 where a stride moves nothing.
    strides: Dims,
    bits: (bool, bool),
    home: Home,
    /// Of its first element, in its window.
    position: usize,
}

/// What one segment is to a follower.
#[derive(Clone, Copy)]
pub struct Span {
    pub home: Home,
    /// The bytes before the window's part, and where the last storage ends.
    pub head: usize,
    pub end: usize,
}

pub struct Form {
    pub head: ManifestHead,
    pub contents: Contents,
    pub types: Types,
    /// Its storages lie within the windows, and their offsets count from there.
    pub manifest: Manifest,
    /// One for each segment.
    pub spans: Vec<Span>,
    /// By path. `None` is a scalar, whose value may change.
    leaves: BTreeMap<String, Option<FormTensor>>,
}

pub fn faulty() -> crate::Error {
    error!(Protocol, "the publisher described a snapshot that cannot exist. It is faulty.")
}

impl Form {
    /// The manifest is checked.
    pub fn new(mut manifest: Manifest) -> Result<Self> {
        let (head, types) = (ManifestHead::of(&manifest), manifest.tree.types.clone());
        let contents = Contents::new(&manifest.storages, &manifest.tree)?;
        let spans = fit_windows(&mut manifest).ok_or_else(faulty)?;
        let mut tensors = manifest.tree.tensors.iter();
        let leaf = |(path, node): (String, &Node)| {
            let layout = (*node == Node::Tensor).then(|| tensors.next()).flatten();
            (path, layout.map(|layout| FormTensor::new(layout, &manifest)))
        };
        let leaves: BTreeMap<_, _> = manifest.tree.paths().into_iter().map(leaf).collect();
        if leaves.values().flatten().count() < manifest.tree.tensors.len() {
            return Err(faulty());
        }
        Ok(Self { head, contents, types, manifest, spans, leaves })
    }

    /// How another differs, unless its bytes mean the same at the same addresses.
    pub fn differences(&self, new: &Self) -> Option<String> {
        let gone = self.leaves.keys().filter(|path| !new.leaves.contains_key(*path));
        let mut found: Vec<_> = gone.map(|path| format!("x{path} is missing")).collect();
        let mut moved = None;
        for (path, leaf) in &new.leaves {
            let how = match (self.leaves.get(path), leaf) {
                (None, _) => "is new".into(),
                (Some(old), new) if old == new => continue,
                (Some(Some(old)), Some(new)) => match old.difference(new) {
                    Some(how) => how,
                    None => {
                        moved = moved.or(Some(path));
                        continue;
                    }
                },
                (_, None) => "is no longer a tensor".into(),
                (_, Some(_)) => "has become a tensor".into(),
            };
            found.push(format!("x{path} {how}"));
        }
        let more = found.len().saturating_sub(MAX_SHOWN);
        found.truncate(MAX_SHOWN);
        found.extend((more > 0).then(|| format!("{more} more differ")));
        let ties =
            |path| format!("its ties differ: x{path}, or a tensor before it, shares other memory");
        (!found.is_empty()).then(|| found.join("; ")).or(moved.map(ties))
    }
}

/// Makes the storages count from their windows, which leave out what lies before the first tensor.
/// `None` unless each home has one segment.
fn fit_windows(
    Manifest { devices, segments, storages, tree, origins, .. }: &mut Manifest,
) -> Option<Vec<Span>> {
    let (mut spans, reaches) = (vec![None::<Span>; segments.len()], tree.reaches(storages.len()));
    for (storage, reach) in storages.iter().zip(&reaches) {
        let Some(segment) = storage.segment else { continue };
        let home = storage.device.map(|at| devices[at as usize].uuid);
        let span = spans[segment as usize].get_or_insert(Span { home, head: HEAD_ROOM, end: 0 });
        (span.home == home).then_some(())?;
        if storage.offset as usize + reach.as_ref()?.bytes.start < HEAD_ROOM {
            span.head = 0;
        }
        span.end = span.end.max((storage.offset + storage.size) as usize);
    }
    let spans: Vec<_> = spans.into_iter().collect::<Option<_>>().filter(|_| origins.is_empty())?;
    let homes: std::collections::BTreeSet<_> = spans.iter().map(|span| span.home).collect();
    (homes.len() == spans.len()).then_some(())?;
    let mut cuts = Vec::new();
    for (storage, reach) in storages.iter_mut().zip(reaches) {
        let head = storage.segment.map_or(0, |at| spans[at as usize].head) as u64;
        let widest = reach.as_ref().map_or(1, |reach| reach.widest) as u64;
        let cut = head.saturating_sub(storage.offset).next_multiple_of(widest);
        (cut <= reach.map_or(0, |reach| reach.bytes.start as u64)).then_some(())?;
        (storage.offset, storage.size) = (storage.offset + cut - head, storage.size - cut);
        cuts.push(cut as i64);
    }
    for tensor in &mut tree.tensors {
        let cut = cuts[tensor.storage as usize] / tensor.dtype.size() as i64;
        tensor.offset = (tensor.offset - cut).max(0);
    }
    Some(spans)
}

impl FormTensor {
    fn new(layout: &Layout, manifest: &Manifest) -> Self {
        let (storage, is_empty) =
            (&manifest.storages[layout.storage as usize], layout.shape.contains(&0));
        let moves = |(&stride, &size): (&i64, &i64)| if is_empty || size == 1 { 0 } else { stride };
        Self {
            dtype: layout.dtype.clone(),
            shape: layout.shape.clone(),
            strides: layout.strides.iter().zip(&layout.shape).map(moves).collect(),
            bits: (layout.conjugate, layout.negative),
            home: storage.device.map(|at| manifest.devices[at as usize].uuid),
            position: if is_empty { 0 } else { layout.first_element(storage.offset as usize) },
        }
    }

    /// `None` if only its position may differ.
    fn difference(&self, new: &Self) -> Option<String> {
        let spell = |home: Home| home.map_or("the CPU".into(), |uuid| spell_uuid(&uuid));
        Some(if self.shape != new.shape {
            format!("has shape {:?} in place of {:?}", new.shape, self.shape)
        } else if self.dtype != new.dtype {
            format!("is {} in place of {}", new.dtype, self.dtype)
        } else if self.strides != new.strides {
            format!("has strides {:?} in place of {:?}", new.strides, self.strides)
        } else if self.home != new.home {
            format!("is on {} in place of {}", spell(new.home), spell(self.home))
        } else if self.bits != new.bits {
            "has another conjugate or negative bit".into()
        } else {
            return None;
        })
    }
}
