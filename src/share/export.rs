//! Shares a value by a token.

use std::sync::Arc;

use super::copier::offer_copies;
use super::{ManifestBuilder, Placement};
use crate::Result;
use crate::os::Deadline;
use crate::owner::Export;
use crate::protocol::MAX_OPENS;
use crate::tensor::{BlockRequest, LocalValue, PickStream, allocate};
use crate::wire::{EncodedMeta, Name, Token};

#[derive(Clone, Copy, Debug)]
pub struct ShareOptions {
    /// `None` is any number of opens.
    pub readers: Option<i64>,
    /// In seconds. `None` is until it is revoked.
    pub ttl: Option<f64>,
    pub copy: Option<bool>,
    pub readonly: bool,
    /// With `copy=False`, whether readers may make no copy either.
    pub binds_readers: bool,
}

impl ShareOptions {
    pub const DEFAULT: Self = Self {
        readers: Some(1),
        ttl: Some(300.0),
        copy: None,
        readonly: false,
        binds_readers: true,
    };
}

/// `published` has the name that `ls` lists it under.
pub fn share(
    published: Option<(&Name, &EncodedMeta)>,
    value: LocalValue,
    ShareOptions { readers, ttl, copy, readonly, binds_readers }: ShareOptions,
    streams: PickStream,
) -> Result<Token> {
    let opens = readers.map(|readers| match u32::try_from(readers) {
        Ok(opens @ 1..=MAX_OPENS) => Ok(opens),
        _ => bail!(
            InvalidArgument,
            "readers must be from 1 to {MAX_OPENS}, or None for any number, not {readers}"
        ),
    });
    let deadline = Deadline::seconds("ttl", ttl)?.at;
    let name = published.map(|(name, _)| Arc::new(name.clone()));
    let export = Export::of_token(opens.transpose()?, deadline, name);
    let forbids_copies = binds_readers && copy == Some(false);
    let placement = Placement { copy, readonly, forbids_copies, ..Placement::default() };
    offer_copies();
    let mut builder = ManifestBuilder::new(value, placement, export, streams)?;
    published.inspect(|&(_, meta)| builder.notes.of_name.meta = meta.clone());
    let find = |request: BlockRequest| allocate(request.place, request.size);
    let blocks = builder.requests().map(find).collect::<Result<_>>()?;
    let spill = builder.fill(blocks, None)?;
    builder.open_in_pool(spill)
}
