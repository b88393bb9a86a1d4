//! Addresses of this process's own, behind which one snapshot after another is mapped.

use std::ops::Range;

use super::Part;
use crate::Result;
use crate::cuda::{Chunk, HeldChunk, Place, VmmMapping, VmmScope};
use crate::os::{Fd, Mmap, pages};

/// What a snapshot's segment may have before its first tensor. It is mapped before the window,
/// since GPU memory maps whole or not at all.
pub const HEAD_ROOM: usize = 2 << 20;

enum Handle {
    Host(Fd),
    Gpu(HeldChunk),
}

/// A peer's segment that is imported and not mapped. It keeps the memory alive.
pub struct Unmapped {
    handle: Handle,
    pub place: Place,
    /// The bytes that go into a window. They end with the segment.
    pub shown: Range<usize>,
    pub readonly: bool,
}

impl Unmapped {
    /// `head` is 0 or `HEAD_ROOM`, and less than the part's size.
    pub fn import(
        Part { file, size }: Part,
        place: Place,
        head: usize,
        readonly: bool,
    ) -> Result<Self> {
        let handle = match place {
            Place::Host => pages::check(&file, size).map(|()| Handle::Host(file))?,
            Place::Gpu(gpu) => Handle::Gpu(Chunk::import(&VmmScope::new(gpu)?, &file)?.into()),
        };
        Ok(Self { handle, place, shown: head..size, readonly })
    }
}

pub(super) enum Window {
    Host(Mmap),
    Gpu(VmmMapping),
}

impl Window {
    /// One that fits segments like that one, with its addresses. Nothing is mapped yet.
    pub fn like(first: &Unmapped) -> Result<(Self, Range<usize>)> {
        let size = first.shown.len();
        let Place::Gpu(gpu) = first.place else {
            let map = Mmap::reserve(size)?;
            let range = map.address()..map.address() + size;
            return Ok((Self::Host(map), range));
        };
        let map = VmmMapping::reserve(&VmmScope::new(gpu)?, HEAD_ROOM + size)?;
        let range = map.range.start + HEAD_ROOM..map.range.end;
        Ok((Self::Gpu(map), range))
    }

    /// The segment is like the first, and no GPU work uses the window.
    pub fn show(&mut self, Unmapped { handle, shown, readonly, .. }: &Unmapped) -> Result<()> {
        match (self, handle) {
            (Self::Host(map), Handle::Host(file)) => map.replace(file, shown.start, !readonly),
            (Self::Gpu(map), Handle::Gpu(chunk)) => map.replace(chunk, shown.end, !readonly),
            _ => unreachable!("the segment lies where the first did"),
        }
    }
}
