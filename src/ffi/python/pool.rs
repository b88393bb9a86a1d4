//! The pluggable allocator behind `cudashare.pool()`. Torch finds these two by name.
#![allow(unsafe_code)]

use crate::cuda::Gpu;
use crate::memory::lent;
use crate::tensor::free_mappings;

/// Null makes torch free its cache and try again, and then raise its out-of-memory error.
#[unsafe(no_mangle)]
extern "C" fn _cudashare_pool_allocate(size: usize, ordinal: i32, _stream: usize) -> usize {
    let lend = || lent::lend(Gpu::by_ordinal(ordinal)?, size);
    lend().or_else(|_| free_mappings().and_then(|()| lend())).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn _cudashare_pool_free(address: usize, _size: usize, ordinal: i32, _stream: usize) {
    let _ = Gpu::by_ordinal(ordinal).and_then(|gpu| lent::take_back(gpu, address));
}
