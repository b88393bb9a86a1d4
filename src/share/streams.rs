//! The streams on which an owner copies for its readers.

use crate::Result;
use crate::cuda::{Gpu, Stream};
use crate::os::Global;

/// With so many unfinished copies on a GPU, a further one queues behind the oldest.
const MAX_BUSY: usize = 64;

/// Those that no thread has, the least recently used first.
static SPARE: Global<Vec<Stream>> = Global::new();

/// A stream with no unfinished copy, which might be waiting for another value or for a peer. No
/// other thread enqueues on it meanwhile.
pub struct RentedStream(pub Stream);

impl RentedStream {
    pub fn take(gpu: &'static Gpu) -> Result<Self> {
        let (scope, mut busy) = (gpu.enter()?, Vec::new());
        loop {
            let next = SPARE.lock().extract_if(.., |stream| stream.gpu == gpu).next();
            match next.map(Self) {
                Some(found) if found.0.is_idle(&scope)? => return Ok(found),
                Some(found) => busy.push(found),
                None if busy.len() < MAX_BUSY => return Stream::create_apart(&scope).map(Self),
                None => return Ok(busy.remove(0)),
            }
        }
    }
}

impl Drop for RentedStream {
    fn drop(&mut self) {
        SPARE.lock().push(self.0);
    }
}
