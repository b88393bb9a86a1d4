//! Opens a token or a name. Whatever can refuse comes before the open is spent.

use std::sync::Arc;

use super::view::Claim;
use super::{Opened, Receiver, View, publish};
use crate::cuda::{Gpu, Place, Stream};
use crate::manifest::{Body, Few, Layout, Manifest, Route, SegmentRef, Source, StorageRef, Token};
use crate::memory::{Segment, import};
use crate::os::Patience;
use crate::peer::directory::Directory;
use crate::peer::{Awaited, Hold, Kept, Lease, Link, reaper};
use crate::{Error, Kind, Result};

pub fn open(source: &Source, timeout: Option<f64>, receiver: &dyn Receiver) -> Result<Opened> {
    let patience = Patience::seconds("timeout", timeout)?;
    let _attention = reaper::attention()?;
    let open = |token: Token| open_token(token, patience, receiver);
    match source {
        Source::Token(token) => open(*token),
        Source::Name(name) => publish::follow(name, patience, open),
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

fn open_token(token: Token, patience: Patience, receiver: &dyn Receiver) -> Result<Opened> {
    let link =
        Link::to(token.entry.owner, patience).map_err(|error| explain_absence(token, error))?;
    let hold = Arc::new(Hold::raise(link, token.entry)?);
    let link = &hold.link;
    let (body, seen) = hold.read()?;
    let manifest = manifest(link, body, patience)?;

    let on_gpu = |tensor: &Layout| manifest.storages[tensor.storage as usize].device.is_some();
    receiver.accept(&manifest.tree, &on_gpu)?;
    let gpus = manifest.devices.iter().map(|device| Gpu::by_uuid(&device.uuid));
    let gpus = gpus.collect::<Result<Few<_>>>()?;
    let streams = gpus.iter().map(|gpu| receiver.stream(gpu)).collect::<Result<Few<Stream>>>()?;
    let mut kept = Kept { holds: [Arc::clone(&hold)].into(), ..Kept::default() };
    for &(owner, fence) in &manifest.inherited {
        let awaited = Awaited::inherit(link, owner, fence, patience)?;
        kept.fences.extend((!awaited.is_finished()?).then_some(awaited));
    }
    let (inherited, mut waits) = (kept.fences.len(), Few::new());
    for (device, &stream) in manifest.devices.iter().zip(&streams) {
        let (scope, own) = (stream.enter()?, device.fence.map(|fence| Awaited::new(link, fence)));
        // The owner's fence follows the inherited ones, but its death would release that one early.
        for awaited in own.iter().chain(&kept.fences[..inherited]) {
            waits.extend(
                awaited.word_to_await(&scope)?.map(|word| (stream, word, awaited.fence.value)),
            );
        }
        kept.fences.extend(own);
    }
    let mut origins = Vec::new();
    for &origin in &manifest.origins {
        let hold = Hold::adopt(origin, patience)?.map(Arc::new);
        kept.holds.extend(hold.clone());
        origins.push(hold.map_or(Claim::Orphan, Claim::Hold));
    }

    let place =
        |storage: &StorageRef| storage.device.map_or(Place::Host, |i| Place::Gpu(gpus[i as usize]));
    let mut segments: Few<Option<Arc<Segment>>> = manifest.segments.iter().map(|_| None).collect();
    let mut located = Few::new();
    for storage in &manifest.storages {
        let Some(number) = storage.segment.map(|number| number as usize) else {
            located.push((place(storage), 0..0, None));
            continue;
        };
        let segment = match &mut segments[number] {
            Some(segment) => segment,
            none => none.insert(map(link, &manifest.segments[number], place(storage), patience)?),
        };
        let range = slice(segment, place(storage), storage.offset, storage.size)?;
        let claim = match storage.origin {
            Some(origin) => origins[origin as usize].clone(),
            None if segment.id.owner == link.owner => Claim::Hold(Arc::clone(&hold)),
            None => Claim::Orphan,
        };
        located.push((place(storage), range, Some((Arc::clone(segment), claim))));
    }
    kept.segments.extend(segments.into_iter().flatten());

    hold.take(seen)?;
    let lease = Arc::new(Lease::new(kept));
    streams.iter().for_each(|&stream| lease.use_on(stream));
    for (stream, word, value) in waits {
        stream.wait_word(&stream.gpu.enter()?, word, value)?;
    }
    let view = |(place, range, backing)| View::create(place, range, Arc::clone(&lease), backing);
    Ok(Opened { tree: manifest.tree, views: located.into_iter().map(view).collect() })
}

fn map(link: &Link, wanted: &SegmentRef, place: Place, patience: Patience) -> Result<Arc<Segment>> {
    import(wanted, place, || link.fetch_parts(wanted.id, patience))
}

/// Checks what the owner claims against the segment as it really is.
fn slice(
    segment: &Segment,
    place: Place,
    offset: u64,
    size: u64,
) -> Result<std::ops::Range<usize>> {
    segment.slice(offset, size).filter(|_| segment.place == place).ok_or_else(|| {
        error!(
            Protocol,
            "the owner describes {size} bytes at offset {offset} of a segment that has {}, or \
             that is on another device. That process is faulty.",
            segment.range.len()
        )
    })
}

#[allow(unsafe_code)]
fn manifest(link: &Link, body: Body, patience: Patience) -> Result<Manifest> {
    let (id, offset, size, checksum) = match body {
        Body::Inline(manifest) => return Ok(manifest),
        Body::Spilled { segment, offset, size, checksum } => (segment, offset, size, checksum),
    };
    let segment =
        map(link, &SegmentRef { id, route: Route::Host, readonly: false }, Place::Host, patience)?;
    let range = slice(&segment, Place::Host, offset, size)?;
    let mut bytes = vec![0; range.len()];
    // SAFETY: the range is mapped while `segment` lives. Only the copy is checked and read.
    unsafe {
        std::ptr::copy_nonoverlapping(range.start as *const u8, bytes.as_mut_ptr(), range.len())
    };
    match (crc32fast::hash(&bytes) == checksum).then(|| Body::decode(&bytes)).transpose()? {
        Some(Body::Inline(manifest)) => Ok(manifest),
        _ => bail!(Protocol, "the owner's description of this value is damaged. Share it again."),
    }
}
