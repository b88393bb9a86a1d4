//! A `storage_handle`, in each of its generations. Pure data, with no I/O.
//!
//! Before torch 2.5 it is the driver's 64 bytes. Since then it is a generation, a kind and a body.

use crate::cuda::IpcHandle;
use crate::{Error, Result};

const LATEST: u8 = 3;
const ALLOCATION: u8 = b'c';
const EXPANDABLE: u8 = b'e';
/// How chunks are named, as generation 3 numbers it, and the size of each name.
const DESCRIPTOR: (u32, usize) = (1, 4);
const FABRIC: (u32, usize) = (2, 64);

#[derive(Clone, Debug, PartialEq)]
pub enum StorageHandle {
    /// One allocation of the default allocator.
    Allocation(IpcHandle),
    Expandable(Chunks),
}

/// Part of an expandable segment: chunks of one size, side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunks {
    pub pid: i32,
    pub size: u64,
    kind: (u32, usize),
    names: Vec<u8>,
}

fn malformed(bytes: &[u8]) -> Error {
    error!(
        BadToken,
        "this storage_handle of {} bytes is in none of torch's formats: it is cut off, or is \
         something else. Pass the second value of _share_cuda_() as it is.",
        bytes.len()
    )
}

impl StorageHandle {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if let Ok(raw) = bytes.try_into() {
            return Ok(Self::Allocation(raw));
        }
        let handle = match *bytes {
            [generation @ 1..=LATEST, EXPANDABLE, ref body @ ..] => {
                Chunks::parse(generation, body).map(Self::Expandable)
            }
            [1..=LATEST, ALLOCATION, ref body @ ..] => body.try_into().ok().map(Self::Allocation),
            [generation @ 1..=u8::MAX, ALLOCATION | EXPANDABLE, ..] => bail!(
                Protocol,
                "this storage_handle is of version {generation}, from a later torch than this \
                 cudashare knows (up to version {LATEST}). Upgrade cudashare, or use \
                 cudashare.share() in the producer."
            ),
            _ => None,
        };
        handle.ok_or_else(|| malformed(bytes))
    }

    /// The handle as that release of torch, by major and minor, reads it.
    pub fn encode(&self, release: (u32, u32)) -> Result<Vec<u8>> {
        let firsts = [(2, 5), (2, 11), (2, 13)];
        let generation = firsts.iter().filter(|&&first| first <= release).count() as u8;
        match self {
            Self::Allocation(raw) if generation == 0 => Ok(raw.into()),
            Self::Allocation(raw) => Ok([&[generation, ALLOCATION], &raw[..]].concat()),
            Self::Expandable(chunks) if generation >= if chunks.kind == FABRIC { 2 } else { 1 } => {
                Ok(chunks.encode(generation))
            }
            Self::Expandable(_) => bail!(
                Unsupported,
                "this tensor is in an expandable segment of a kind that torch {}.{} cannot open. \
                 Run the producer with expandable_segments:False, or open it with \
                 cudashare.compat.rebuild_cuda_tensor().",
                release.0,
                release.1
            ),
        }
    }
}

impl Chunks {
    /// The header is a C struct: pid, chunk size, count and, in generation 3, the kind of name.
    fn parse(generation: u8, body: &[u8]) -> Option<Self> {
        let (header, names) = body.split_at_checked(if generation == 3 { 32 } else { 24 })?;
        let field =
            |number: usize| header.as_chunks().0.get(number).map(|&f| u64::from_le_bytes(f));
        let (pid, size, count) = (field(0)? as i32, field(1)?, field(2)?);
        let fits = |&(number, each): &(u32, usize)| {
            count.checked_mul(each as u64) == Some(names.len() as u64)
                && field(3).is_none_or(|stated| stated as u32 == number)
        };
        let kind = [DESCRIPTOR, FABRIC].into_iter().find(fits)?;
        let plausible = pid > 0 && (1..1 << 46).contains(&size.checked_mul(count)?);
        plausible.then(|| Self { pid, size, kind, names: names.into() })
    }

    fn encode(&self, generation: u8) -> Vec<u8> {
        let count = (self.names.len() / self.kind.1) as u64;
        let header = [self.pid as u64, self.size, count, self.kind.0.into()].map(u64::to_le_bytes);
        let header = header[..if generation == 3 { 4 } else { 3 }].as_flattened();
        [&[generation, EXPANDABLE], header, &self.names].concat()
    }

    /// The producer's descriptor for each chunk. `None` if it has named them by fabric handles.
    pub fn descriptors(&self) -> Option<Vec<i32>> {
        let numbers = self.names.as_chunks().0.iter().map(|&number| i32::from_le_bytes(number));
        (self.kind == DESCRIPTOR).then(|| numbers.collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const RELEASES: [(u32, u32); 4] = [(2, 1), (2, 5), (2, 11), (2, 16)];

    fn handles() -> impl Strategy<Value = StorageHandle> {
        let chunks = (1..i32::MAX, 1u64..1 << 30, vec(any::<[u8; 64]>(), 1..4), any::<bool>());
        prop_oneof![
            any::<[u8; 64]>().prop_map(StorageHandle::Allocation),
            chunks.prop_map(|(pid, size, names, fabric)| {
                let kind = if fabric { FABRIC } else { DESCRIPTOR };
                StorageHandle::Expandable(Chunks { pid, size, kind, names: names.concat() })
            }),
        ]
    }

    proptest! {
        #[test]
        fn what_is_written_for_a_release_reads_back_the_same(handle in handles()) {
            prop_assert!(handle.encode(RELEASES[3]).is_ok());
            for bytes in RELEASES.iter().filter_map(|&release| handle.encode(release).ok()) {
                prop_assert_eq!(&StorageHandle::parse(&bytes).unwrap(), &handle);
            }
        }

        #[test]
        fn a_cut_handle_is_refused_and_a_changed_one_never_panics(
            handle in handles(), at in any::<prop::sample::Index>(), byte: u8,
        ) {
            let mut bytes = handle.encode(RELEASES[3]).unwrap();
            let at = at.index(bytes.len());
            prop_assert_eq!(StorageHandle::parse(&bytes[..at]).is_ok(), at == 64);
            bytes[at] = byte;
            if let Ok(changed) = StorageHandle::parse(&bytes) {
                prop_assert!(changed.encode(RELEASES[3]).is_ok());
            }
        }
    }
}
