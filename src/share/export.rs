//! The ways to share a value: by a token, under a name, or as a frame.

use std::sync::Arc;

use super::builder::draft;
use crate::Result;
use crate::cuda::{Place, Stream};
use crate::lease::PeerFence;
use crate::memory::PoolBlock;
use crate::os::Deadline;
use crate::owner::Export;
use crate::protocol::MAX_OPENS;
use crate::tensor::{LocalValue, PickStream, Storage};
use crate::wire::{EntryId, Label, Name, Token};

#[derive(Clone, Copy, Debug)]
pub struct ShareOptions {
    pub readers: Option<i64>,
    pub ttl: Option<f64>,
    pub copy: Option<bool>,
    pub readonly: bool,
}

/// The memory of a channel. `stream` is the one that the call is ordered on.
pub trait Slots {
    /// A block that readers will map.
    fn slot(&self, place: Place, size: usize, stream: Option<Stream>) -> Result<Arc<PoolBlock>>;
    /// A block that a frame only passes through.
    fn staging(&self, place: Place, size: usize, stream: Option<Stream>) -> Result<Arc<PoolBlock>>;
    /// The frame is made of another owner's unfinished value.
    fn inherit(&self, awaited: &PeerFence);
}

/// What makes a value a frame.
pub struct Framing<'a> {
    pub channel: &'a Arc<Name>,
    pub label: Label,
    /// Where its tensors go. `None` leaves each on its device.
    pub destination: Option<Place>,
    /// It lies in a block of `slots` that its writer has finished with.
    pub lent: bool,
    pub slots: &'a dyn Slots,
}

/// Opens an entry for any number of opens, until it is revoked.
pub fn share_frame(value: LocalValue, framing: Framing, streams: PickStream) -> Result<EntryId> {
    let arrived = |storage: &Storage| framing.destination.is_none_or(|to| to == storage.place);
    let copy = Some(!(framing.lent && value.storages.iter().all(arrived)));
    let options = ShareOptions { readers: None, ttl: None, copy, readonly: false };
    let export = Export::of_frame(framing.channel);
    draft(value, options, export, Some(framing), streams).map(|token| token.entry)
}

pub fn share(value: LocalValue, options: ShareOptions, streams: PickStream) -> Result<Token> {
    share_as(None, value, options, streams)
}

/// `name` is what `ls` lists it under.
pub fn share_as(
    name: Option<Arc<Name>>,
    value: LocalValue,
    options: ShareOptions,
    streams: PickStream,
) -> Result<Token> {
    let opens = options.readers.map(|readers| match u32::try_from(readers) {
        Ok(opens @ 1..=MAX_OPENS) => Ok(opens),
        _ => bail!(
            InvalidArgument,
            "readers must be from 1 to {MAX_OPENS}, or None for any number, not {readers}"
        ),
    });
    let deadline = Deadline::seconds("ttl", options.ttl)?.at;
    let export = Export { opens: opens.transpose()?, deadline, name, ..Export::default() };
    draft(value, options, export, None, streams)
}
