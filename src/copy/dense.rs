//! A tensor as row-major bytes, for a library that takes an address and knows nothing of streams.
#![allow(unsafe_code)]

use super::finish::finish_copies;
use super::strides::{Squeezed, Strides, Walk};
use crate::Result;
use crate::cuda::{Address, Place, Stream};
use crate::lease::SharedKeepAlive;
use crate::memory::Scratch;
use crate::tensor::{Storage, wait};
use crate::wire::Layout;

/// What the borrower does with the bytes.
#[derive(Clone, Copy)]
pub struct Access {
    pub reads: bool,
    pub writes: bool,
    /// It can use a GPU's addresses.
    pub reaches_gpu: bool,
}

/// The tensor's own memory where that will do, and else a copy in CPU memory.
pub struct DenseBuffer {
    pub layout: Layout,
    pub address: usize,
    pub size: usize,
    pub writable: bool,
    /// Keeps the bytes at `address` allocated.
    pub keep_alive: SharedKeepAlive,
    detour: Option<Detour>,
}

/// The way between a tensor and its copy.
enum Detour {
    /// With the address of the tensor's first element.
    Cpu(Walk, usize),
    /// With the addresses of the packed form, and of the start of the tensor's memory.
    Gpu { stream: Stream, plan: Squeezed, packed: usize, start: usize },
}

fn byte_size(layout: &Layout, storage: &Storage) -> Result<usize> {
    layout
        .check(storage.range.len() as u64)
        .map_err(|why| error!(NotShareable, "this tensor cannot be used: {why}"))?;
    let size = layout.shape.iter().product::<i64>().checked_mul(layout.dtype.size() as i64);
    size.map(|size| size as usize)
        .ok_or_else(|| error!(InvalidArgument, "shape {:?} overflows 64 bits", layout.shape))
}

fn is_plain(layout: &Layout) -> bool {
    !layout.conjugate && !layout.negative && Strides::of(layout).direct().axes.is_empty()
}

impl DenseBuffer {
    /// The tensor's own memory, at once.
    pub fn in_place(layout: Layout, storage: Storage) -> Result<Self> {
        let size = byte_size(&layout, &storage)?;
        if size > 0 && !is_plain(&layout) {
            bail!(
                NotShareable,
                "a buffer is one run of bytes, and this tensor (shape {:?}, strides {:?}) is not \
                 contiguous, or is a lazy conjugate or negative view. Make a contiguous copy, or \
                 use cudashare.mpi.buffer(), which takes any tensor.",
                layout.shape,
                layout.strides
            );
        }
        let offset = if size == 0 { 0 } else { layout.offset as usize * layout.dtype.size() };
        let (address, writable) = (storage.range.start + offset, storage.is_writable());
        let keep_alive = SharedKeepAlive::new(storage);
        Ok(Self { layout, address, size, writable, keep_alive, detour: None })
    }

    /// Bytes that are ready for the borrower. `stream` is given if the tensor is on a GPU.
    /// A tensor that cannot be written gives bytes that are not `writable`.
    pub fn lend(
        layout: Layout,
        storage: Storage,
        stream: Option<Stream>,
        access: Access,
    ) -> Result<Self> {
        let size = byte_size(&layout, &storage)?;
        let writable = access.writes
            && storage.is_writable()
            && (size == 0 || !Strides::of(&layout).may_overlap());
        if !access.reads && !writable {
            bail!(
                InvalidArgument,
                "this tensor cannot be written: it is read-only, or its elements overlap, as those \
                 of an expanded tensor do. Receive into a copy of it."
            );
        }
        wait(std::slice::from_ref(&storage), None)?;
        if size == 0 || is_plain(&layout) && (stream.is_none() || access.reaches_gpu) {
            let dense = Self { writable, ..Self::in_place(layout, storage)? };
            return finish_copies(&dense.keep_alive, stream.as_slice(), || Ok(())).map(|()| dense);
        }
        sign_bits(&layout)?;
        let (strides, gpu) = (Strides::of(&layout), stream.map(|stream| stream.gpu));
        stream.map(Stream::enter).transpose()?;
        let scratch = Scratch::take(size, gpu)?;
        let (address, mut extra) = (scratch.address(), None);
        let at = |offset: i64| storage.range.start + offset as usize;
        let detour = match stream {
            None => Detour::Cpu(strides.direct(), at(layout.offset * layout.dtype.size() as i64)),
            Some(stream) => {
                let plan = strides.by_way_of_packing();
                let packed = match plan.arrange.axes.is_empty() {
                    true => address,
                    false => extra.insert(Scratch::take(plan.size, gpu)?).address(),
                };
                let start = at(layout.reach().expect("it is checked").start);
                Detour::Gpu { stream, plan, packed, start }
            }
        };
        let (keep_alive, detour) = (SharedKeepAlive::new((storage, scratch, extra)), Some(detour));
        let dense = Self { layout, address, size, writable, keep_alive, detour };
        if access.reads {
            dense.fetch()?;
        }
        Ok(dense)
    }

    /// Whether the borrower's writes reach the tensor only by `give_back`.
    pub fn is_copy(&self) -> bool {
        self.detour.is_some()
    }

    fn fetch(&self) -> Result<()> {
        // SAFETY: `keep_alive` keeps every form, and each has the size that its walk needs.
        unsafe {
            match self.detour {
                None => return Ok(()),
                Some(Detour::Cpu(ref walk, first)) => walk.copy(self.address, first),
                Some(Detour::Gpu { stream, ref plan, packed, start }) => {
                    let (to, from) = ((Place::Host, packed), (Place::Gpu(stream.gpu), start));
                    self.transfer(stream, &plan.squeeze, to, from)?;
                    if packed != self.address {
                        plan.arrange.copy(self.address, packed + plan.first);
                    }
                }
            }
        }
        self.flip_signs()
    }

    /// Finishes the borrower's writes. It touches no byte between the tensor's elements.
    pub fn give_back(self) -> Result<()> {
        let Some(detour) = self.detour.as_ref().filter(|_| self.writable) else { return Ok(()) };
        self.flip_signs()?;
        // SAFETY: as in `fetch`. The tensor is writable, and no two of its elements overlap.
        unsafe {
            match *detour {
                Detour::Cpu(ref walk, first) => walk.reversed().copy(first, self.address),
                Detour::Gpu { stream, ref plan, packed, start } => {
                    if packed != self.address {
                        plan.arrange.reversed().copy(packed + plan.first, self.address);
                    }
                    let (to, from) = ((Place::Gpu(stream.gpu), start), (Place::Host, packed));
                    self.transfer(stream, &plan.squeeze.reversed(), to, from)?;
                }
            }
        }
        Ok(())
    }

    /// Copies from the walk's far side to its near one, and waits.
    ///
    /// # Safety
    /// `keep_alive` keeps both sides, and the one on the CPU is pinned.
    unsafe fn transfer(
        &self,
        stream: Stream,
        walk: &Walk,
        to: Address,
        from: Address,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        finish_copies(&self.keep_alive, &[stream], || unsafe { walk.enqueue(stream, to, from) })
    }

    /// Turns a lazy view's memory into its values, or back.
    fn flip_signs(&self) -> Result<()> {
        for byte in sign_bits(&self.layout)? {
            for element in (0..self.size).step_by(self.layout.dtype.size()) {
                // SAFETY: the byte lies in our copy.
                unsafe { *((self.address + element + byte) as *mut u8) ^= 0x80 };
            }
        }
        Ok(())
    }
}

/// The bytes of an element whose top bit differs between a lazy view's memory and its value.
fn sign_bits(layout: &Layout) -> Result<Vec<usize>> {
    let (&Layout { conjugate, negative, ref dtype, .. }, size) = (layout, layout.dtype.size());
    let parts = match dtype.name() {
        name if name.contains("complex") => {
            vec![(negative, size / 2 - 1), (negative != conjugate, size - 1)]
        }
        name if !negative || name.contains("float") && size > 1 => vec![(negative, size - 1)],
        _ => {
            bail!(Unsupported, "a lazy negative view of {dtype} has no buffer. Use resolve_neg().")
        }
    };
    Ok(parts.into_iter().filter_map(|(flipped, byte)| flipped.then_some(byte)).collect())
}
