//! Opens a token, a name or a frame. Whatever can refuse comes before the open is spent.

use std::sync::Arc;

use super::mapping::{Fetch, map, slice};
use super::{Description, publish};
use crate::copy::relocate;
use crate::cuda::{Gpu, Place, Stream};
use crate::lease::{Hold, Kept, Lease, OwnerConnection, PeerFence, StreamWait, Tally, reaper};
use crate::memory::Segment;
use crate::os::{Deadline, shortage};
use crate::peer::Directory;
use crate::protocol::StateWord;
use crate::tensor::{Claim, Located, Opened, Receiver, View};
use crate::wire::{Fence, Few, Layout, Manifest, PeerId, StorageRef, Token, TokenOrName};
use crate::{Error, Kind, Result};

/// The seconds that every interface waits, by default, for a name or a writer to appear.
pub const TIME_TO_APPEAR: f64 = 10.0;

pub fn open(source: &TokenOrName, timeout: Option<f64>, receiver: &dyn Receiver) -> Result<Opened> {
    let deadline = Deadline::seconds("timeout", timeout)?;
    let _tidy = reaper::tidy_guard()?;
    let open = |token: Token| shortage::retrying(|| open_token(token, deadline, receiver));
    match source {
        TokenOrName::Token(token) => open(*token),
        TokenOrName::Name(name) => publish::resolve(name, deadline, open),
    }
}

/// An owner that cannot be found has exited, unless it uses another directory.
fn explain_absence(token: Token, error: Error) -> Error {
    match Directory::get() {
        Ok(ours) if error.kind == Kind::NotFound && ours.identity() != token.directory => error!(
            NotFound,
            "this token was made by a process that does not share the directory {ours} with this \
             one. Give both the same CUDASHARE_DIR. For containers, start both with --ipc=host, or \
             with -v cudashare:/cudashare -e CUDASHARE_DIR=/cudashare."
        ),
        _ => error,
    }
}

fn open_token(token: Token, deadline: Deadline, receiver: &dyn Receiver) -> Result<Opened> {
    let connection = OwnerConnection::to(token.entry.owner, deadline)
        .map_err(|error| explain_absence(token, error))?;
    let hold = Arc::new(Hold::raise(connection, token.entry)?);
    let fetch = |id| hold.owner.fetch_parts(id, deadline);
    let (body, seen) = hold.read()?;
    let Description { manifest, .. } = Description::read(body, &fetch)?;
    let opening = Opening::check(manifest, None, receiver).map_err(|error| match error.kind {
        Kind::Unsupported => error.and("The token is not spent."),
        _ => error,
    })?;
    let inherit = |earlier| PeerFence::inherit(&hold.owner, earlier, deadline);
    let inquiry = Inquiry { fetch: &fetch, inherit: &inherit, deadline };
    Ok(opening.finish(&hold, inquiry, None, Some(seen))?.0)
}

/// How peers are asked for what this process lacks.
pub struct Inquiry<'a> {
    pub fetch: Fetch<'a>,
    /// Finds a fence of an earlier owner.
    pub inherit: &'a dyn Fn((PeerId, Fence)) -> Result<PeerFence>,
    /// For meeting the first owners of memory that was shared onward.
    pub deadline: Deadline,
}

/// A value that its receiver is able to take.
pub struct Opening<'a> {
    manifest: Manifest,
    gpus: Few<&'static Gpu>,
    destination: Option<Place>,
    receiver: &'a dyn Receiver,
}

impl<'a> Opening<'a> {
    /// A refusal here would be the same every time. Tensors are copied to `destination` if they
    /// lie elsewhere.
    pub fn check(
        manifest: Manifest,
        destination: Option<Place>,
        receiver: &'a dyn Receiver,
    ) -> Result<Self> {
        let on_gpu = |tensor: &Layout| match destination {
            Some(place) => place != Place::Host,
            None => manifest.storages[tensor.storage as usize].device.is_some(),
        };
        receiver.accept(&manifest.tree, &on_gpu)?;
        let gpus = manifest.devices.iter().map(|device| Gpu::by_uuid(&device.uuid));
        Ok(Self { gpus: gpus.collect::<Result<_>>()?, manifest, destination, receiver })
    }

    /// Maps the value, spends an open of an entry that was `seen` so, and orders the receiver's
    /// streams behind its fences.
    pub fn finish(
        self,
        hold: &Arc<Hold>,
        Inquiry { fetch, inherit, deadline }: Inquiry,
        tally: Option<Tally>,
        seen: Option<StateWord>,
    ) -> Result<(Opened, Arc<Lease>)> {
        let (connection, manifest) = (&hold.owner, &self.manifest);
        let target = self.destination.and_then(Place::gpu);
        let used = self.gpus.iter().map(|&gpu| target.unwrap_or(gpu));
        let used = used.chain(target.filter(|_| self.gpus.is_empty()));
        let streams = used.map(|gpu| self.receiver.stream(gpu)).collect::<Result<Few<Stream>>>()?;
        let mut kept = Kept { holds: [Arc::clone(hold)].into(), ..Kept::default() };
        for &earlier in &manifest.inherited {
            let awaited = inherit(earlier)?;
            kept.fences.extend((!awaited.is_finished()?).then_some(awaited));
        }
        let (inherited, mut waits) = (kept.fences.len(), Few::new());
        for (number, &stream) in streams.iter().enumerate() {
            let fence = manifest.devices.get(number).and_then(|device| device.fence);
            let own = fence.map(|fence| PeerFence::new(connection, fence));
            stream.refuse_capture()?;
            // The owner's fence follows the inherited ones, but its death would release it early.
            for awaited in own.iter().chain(&kept.fences[..inherited]) {
                waits.extend(awaited.wait_on(stream)?);
            }
            kept.fences.extend(own);
        }
        let mut located = self.locate(hold, fetch, deadline, &mut kept)?;

        seen.map_or(Ok(()), |seen| hold.take(seen))?;
        let (mut lease, mut tree) = (Lease::new(kept), self.manifest.tree);
        lease.tally = tally;
        streams.iter().for_each(|&stream| lease.use_on(stream));
        waits.into_iter().try_for_each(StreamWait::enqueue)?;
        if let Some(to) = self.destination.filter(|&to| located.iter().any(|at| at.0 != to)) {
            relocate(&mut tree, &mut located, &mut lease, to, &streams)?;
        }
        let lease = Arc::new(lease);
        let view = |located| View::create(located, Arc::clone(&lease));
        Ok((Opened { tree, views: located.into_iter().map(view).collect() }, lease))
    }

    /// Finds each storage, and adds what they need to `kept`.
    fn locate(
        &self,
        hold: &Arc<Hold>,
        fetch: Fetch,
        deadline: Deadline,
        kept: &mut Kept,
    ) -> Result<Few<Located>> {
        let (manifest, mut origins) = (&self.manifest, Vec::new());
        for &origin in &manifest.origins {
            let hold = Hold::adopt(&hold.owner, origin, deadline)?.map(Arc::new);
            kept.holds.extend(hold.clone());
            origins.push(hold.map_or(Claim::Orphan, Claim::Hold));
        }
        let mut segments: Few<Option<Arc<Segment>>> =
            manifest.segments.iter().map(|_| None).collect();
        let mut located = Few::new();
        for &StorageRef { device, segment, origin, offset, size } in &manifest.storages {
            let place = device.map_or(Place::Host, |i| Place::Gpu(self.gpus[i as usize]));
            let Some(number) = segment.map(|number| number as usize) else {
                located.push((place, 0..0, None));
                continue;
            };
            let segment = match &mut segments[number] {
                Some(segment) => segment,
                none => none.insert(map(&manifest.segments[number], place, fetch)?),
            };
            let range = slice(segment, place, offset, size)?;
            let claim = match origin {
                Some(origin) => origins[origin as usize].clone(),
                None if segment.id.owner == hold.owner.id => Claim::Hold(Arc::clone(hold)),
                None => Claim::Orphan,
            };
            located.push((place, range, Some((Arc::clone(segment), claim))));
        }
        kept.segments.extend(segments.into_iter().flatten());
        Ok(located)
    }
}
