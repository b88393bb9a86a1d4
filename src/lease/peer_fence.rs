//! Another process's fence: asking whether it has passed, and putting a stream behind it.

use std::sync::Arc;

use super::OwnerConnection;
use crate::Result;
use crate::cuda::{DeviceWord, Stream};
use crate::os::Deadline;
use crate::protocol::{FencePage, Progress, incomplete};
use crate::wire::{Fence, PeerId};

/// A stream's wait for a fence, past all that could refuse it.
pub struct StreamWait {
    stream: Stream,
    page: Arc<FencePage>,
    located: (Fence, Option<DeviceWord>),
}

impl StreamWait {
    /// The deadline counts only where the stream cannot wait, and so this thread does.
    pub fn enqueue(self, deadline: Deadline) -> Result<()> {
        self.page.precede(self.stream, self.located, deadline)
    }
}

/// A fence of another process.
#[derive(Clone)]
pub struct PeerFence {
    pub owner: PeerId,
    pub fence: Fence,
    pub page: Arc<FencePage>,
    /// `None` if that process was dead before we met it. Dropped after the page, so that closing
    /// the connection, in the background, is what unregisters it.
    connection: Option<Arc<OwnerConnection>>,
}

impl PeerFence {
    pub fn new(connection: &Arc<OwnerConnection>, fence: Fence) -> Self {
        let page = Arc::clone(&connection.fences);
        Self { owner: connection.id, fence, page, connection: Some(Arc::clone(connection)) }
    }

    /// A fence of an earlier owner, which reached us through `middle`.
    pub fn inherit(
        middle: &OwnerConnection,
        (owner, fence): (PeerId, Fence),
        deadline: Deadline,
    ) -> Result<Self> {
        if let Some(connection) = middle.to_earlier(owner, deadline)? {
            return Ok(Self::new(&connection, fence));
        }
        let page = Arc::new(middle.fetch_fences(owner, deadline)?);
        Ok(Self { owner, fence, page, connection: None })
    }

    /// What puts the stream's later work behind the fence, unless the work has finished.
    pub fn wait_on(&self, stream: Stream) -> Result<Option<StreamWait>> {
        let wait =
            |word| StreamWait { stream, page: Arc::clone(&self.page), located: (self.fence, word) };
        (!self.is_finished()?)
            .then(|| self.page.locate(stream.gpu, self.fence).map(wait))
            .transpose()
    }

    /// Enqueues that wait. The stream is not capturing a graph.
    pub fn precede(&self, stream: Stream, deadline: Deadline) -> Result<()> {
        self.wait_on(stream)?.map_or(Ok(()), |wait| wait.enqueue(deadline))
    }

    /// Whether the work has finished. `PeerDied` if it never will.
    pub fn is_finished(&self) -> Result<bool> {
        let dead = self.connection.as_ref().is_none_or(|connection| connection.is_dead());
        match self.page.progress(self.fence) {
            Progress::Finished => Ok(true),
            Progress::Pending if !dead => Ok(false),
            _ => Err(incomplete()),
        }
    }
}
