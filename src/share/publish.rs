//! Publishing a value under a name: in place, as a snapshot, or through the keeper.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::copier::offer_copies;
use super::recipe::{Outline, Recipe};
use super::snapshot::Snapshot;
use super::{Listing, ShareOptions, keeping, names, pushes, share};
use crate::Result;
use crate::copy::{CanonicalLayout, Conversion};
use crate::cuda::Place;
use crate::lease::{KeepAlive, Kept, Lease};
use crate::memory::{PoolBlock, own_id, trim_worn};
use crate::os::room;
use crate::peer::{Directory, VALUE};
use crate::tensor::{Claim, LocalValue, Located, Opened, PickStream, View};
use crate::wire::{Cause, Dtype, EncodedMeta, Name, TENSOR_ROOM, Token, Tree};

/// What only `publish` takes. The last two make a snapshot.
#[derive(Default)]
pub struct PublishOptions {
    pub meta: EncodedMeta,
    pub conversion: Option<Conversion>,
    pub keep: bool,
}

/// Any number of opens are allowed, until it is replaced or withdrawn.
pub fn publish(
    name: &Name,
    value: LocalValue,
    (sharing, options): (ShareOptions, PublishOptions),
    streams: PickStream,
) -> Result<u64> {
    let PublishOptions { meta, conversion, keep } = options;
    let needs_snapshot = keep || conversion.is_some();
    if needs_snapshot && sharing.copy == Some(false) {
        bail!(
            InvalidArgument,
            "`dtype` and `keep` make a snapshot, which copy=False forbids. Leave `copy` out."
        );
    }
    let push = Push::new(name, meta, keep, Some(Cause::Asked))?;
    if !(needs_snapshot
        || sharing.copy == Some(true) && pushes::deserves_segments(name, &value.tree))
    {
        let sharing = ShareOptions { readers: None, ttl: None, ..sharing };
        let token = share(Some((name, &push.meta)), value, sharing, streams)?;
        return install(name, token, &push.meta, push.floor).inspect(|_| pushes::forget(name));
    }
    let known =
        pushes::last_recipe(name).filter(|it| it.fits(&value.tree, &value.storages, &conversion));
    let (recipe, storages) = match known {
        Some(recipe) => (recipe, value.storages),
        None => {
            let (tree, storages) = value.checked()?;
            (Arc::new(Recipe::new(tree, &storages, conversion)?), storages)
        }
    };
    let mut snapshot = Snapshot::begin(name, &recipe.outline, sharing.readonly, streams)?;
    snapshot.read_from(storages)?;
    // SAFETY: the recipe fits those storages.
    unsafe { snapshot.fill(&recipe, Box::new(())) }?;
    push.finish(snapshot, &recipe.outline, Some(Arc::clone(&recipe)))
}

/// Makes the name's next snapshot by its last `recipe`, with no value to describe and compare.
///
/// # Safety
/// The recipe `is_of_dict`, and `sources` keeps each tensor that it `has_item` for. None is ours.
pub unsafe fn publish_again(
    name: &Name,
    (recipe, sources): (Arc<Recipe>, KeepAlive),
    (readonly, PublishOptions { meta, keep, .. }): (bool, PublishOptions),
    streams: PickStream,
) -> Result<u64> {
    let push = Push::new(name, meta, keep, Some(Cause::Asked))?;
    let mut snapshot = Snapshot::begin(name, &recipe.outline, readonly, streams)?;
    // SAFETY: the caller's promise.
    unsafe { snapshot.fill(&recipe, sources) }?;
    push.finish(snapshot, &recipe.outline, Some(Arc::clone(&recipe)))
}

fn install(name: &Name, token: Token, meta: &EncodedMeta, floor: u64) -> Result<u64> {
    let directory = Directory::get()?;
    let keeper = keeping::keeper_of(directory, name).ok().flatten();
    let version = names::install(name, (token, meta), floor, keeper.as_slice())?;
    let version = version.ok_or_else(|| names::taken(name, directory))?;
    keeper.inspect(|&keeper| keeping::tell_of_successor(directory, keeper, name, version));
    Ok(version)
}

/// What becomes of a value once it is ready.
struct Push {
    name: Name,
    floor: u64,
    meta: EncodedMeta,
    keep: bool,
    cause: Option<Cause>,
}

impl Push {
    /// It comes before any work, so that a missing keeper costs none.
    fn new(name: &Name, meta: EncodedMeta, keep: bool, cause: Option<Cause>) -> Result<Self> {
        let floor = names::floor(name)?;
        keep.then(keeping::require_keeper).transpose()?;
        Ok(Self { name: name.clone(), floor, meta, keep, cause })
    }

    fn finish(
        self,
        mut snapshot: Snapshot,
        outline: &Outline,
        recipe: Option<Arc<Recipe>>,
    ) -> Result<u64> {
        let Self { name, floor, meta, keep, cause } = self;
        if !keep {
            offer_copies();
            let token = snapshot.open(outline, &meta, cause)?;
            let version = install(&name, token, &meta, floor);
            return version.inspect(|_| pushes::remember(&name, recipe, Some(token.entry)));
        }
        let version = snapshot.hand_over((&name, floor), outline, &meta, cause);
        trim_worn();
        let directory = Directory::get()?;
        let version = version?.ok_or_else(|| names::taken(&name, directory))?;
        pushes::remember(&name, recipe, None);
        names::withdraw(&name, version, Directory::remove_link).map(|_| version)
    }
}

/// A snapshot that its caller fills. Dropping it publishes nothing.
pub struct BlankSnapshot {
    snapshot: Snapshot,
    outline: Outline,
    layout: CanonicalLayout,
    push: Push,
}

impl BlankSnapshot {
    /// `places` are those of the tree's storages, which only say what is tied. `is_copy` is what
    /// `info` tells its readers.
    pub fn new(
        name: &Name,
        (tree, places): (&Tree, &[Place]),
        (readonly, is_copy, PublishOptions { meta, keep, .. }): (bool, bool, PublishOptions),
        streams: PickStream,
    ) -> Result<Self> {
        let push = Push::new(name, meta, keep, is_copy.then_some(Cause::Asked))?;
        tree.check(|index| places.get(index).and(Some(1 << 46)))
            .map_err(|why| error!(NotShareable, "this value cannot be shared: {why}"))?;
        room::ensure(tree.room() + tree.tensors.len() * TENSOR_ROOM)?;
        // Addresses at which no two storages overlap.
        let (mut starts, mut end) = (Vec::new(), 0usize);
        for (&place, reach) in places.iter().zip(tree.reaches(places.len())) {
            starts.push((place, end));
            end = (end + reach.map_or(0, |reach| reach.bytes.end)).next_multiple_of(256);
            if end >= 1 << 62 {
                bail!(InvalidArgument, "these tensors are more memory than any machine has");
            }
        }
        let layout = CanonicalLayout::new(tree, &starts, None);
        let outline = Outline::of(&layout)?;
        let snapshot = Snapshot::begin(name, &outline, readonly, streams)?;
        Ok(Self { snapshot, outline, layout, push })
    }

    pub fn block(&self, place: Place) -> Option<&Arc<PoolBlock>> {
        self.snapshot.blocks.iter().find(|block| block.segment.place == place)
    }

    /// Each tensor's dtype, and the offset of its first element in its block.
    pub fn positions(&self) -> impl Iterator<Item = (&Dtype, usize)> {
        self.layout.tree.tensors.iter().map(|tensor| {
            let bytes = &self.layout.storages[tensor.storage as usize].1;
            (&tensor.dtype, tensor.first_element(bytes.as_ref().map_or(0, |bytes| bytes.start)))
        })
    }

    /// Its tensors, to write to on those streams.
    pub fn tensors(&self, streams: PickStream) -> Result<Opened> {
        let lease =
            Arc::new(Lease::new(Kept { blocks: self.snapshot.blocks.clone(), ..Kept::default() }));
        for &gpu in &self.outline.gpus {
            lease.use_on(streams(gpu)?);
        }
        let locate = |(place, bytes): &(Place, Option<_>)| -> Located {
            let Some((block, bytes)) = self.block(*place).zip(bytes.clone()) else {
                return (*place, 0..0, None);
            };
            let backing = (Arc::clone(&block.segment), Claim::Block(Arc::clone(block)));
            (*place, block.addresses(bytes), Some(backing))
        };
        let view = |storage| View::create(locate(storage), Arc::clone(&lease));
        Ok(Opened {
            tree: self.layout.tree.clone(),
            views: self.layout.storages.iter().map(view).collect(),
        })
    }

    /// The writes are finished, or enqueued on the streams that it was made with.
    pub fn publish(self) -> Result<u64> {
        self.push.finish(self.snapshot, &self.outline, None)
    }
}

/// For a caller who would rather know before long work.
pub fn check_free(name: &Name) -> Result<()> {
    let directory = Directory::get()?;
    let holder = Listing::read(directory, &name.file(VALUE))?.map(|listing| listing.publisher);
    match holder.filter(|&holder| holder != own_id() && !directory.is_gone(holder)) {
        Some(_) if keeping::keeper_of(directory, name)?.is_none() => {
            Err(names::taken(name, directory))
        }
        _ => Ok(()),
    }
}

/// Withdraws a name of this process, or of the keeper.
pub fn unpublish(name: &Name) -> Result<()> {
    pushes::forget(name);
    let (directory, was_ours) =
        (Directory::get()?, names::withdraw(name, 0, Directory::remove_link)?);
    let keeper = keeping::keeper_of(directory, name)?.filter(|_| !was_ours);
    if !(was_ours || keeper.map_or(Ok(false), |keeper| keeping::remove(keeper, name))?) {
        bail!(
            NotFound,
            "this process has not published {name}, and no keeper in {directory} has it. Only its \
             publisher can unpublish it."
        );
    }
    Ok(())
}
