//! Has the readers drop their idle mappings of this process's memory, each of which pins it.

use std::time::Duration;

use rustix::io::Errno;

use super::Owner;
use crate::Result;
use crate::os::{Deadline, Socket};
use crate::peer::{Directory, PEER};
use crate::wire::{PeerId, Reply, Request, message};

/// What a stopped reader gets. One that cannot be asked drops its mappings by itself in about that
/// time.
const TIME_TO_DROP: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// Each takes a descriptor.
const AT_ONCE: usize = 256;

enum Recall {
    /// The connection's number, and its reader. An earlier release does not say who it is.
    Due(u64, Option<PeerId>),
    Asked(u64, Socket),
    /// Only its death ends the wait.
    Unreachable(u64),
}

impl Recall {
    /// `None` once that reader has no idle mapping.
    fn advance(self, owner: &Owner, directory: &Directory, may_ask: bool) -> Option<Self> {
        match self {
            Self::Due(_, Some(reader)) if reader == owner.id => None,
            Self::Due(key, Some(reader)) if may_ask => {
                let request = message::encode(1, &Request::Trim { owner: owner.id });
                let ask = |socket: Socket| socket.send(&request, &[]).map(|()| socket);
                let asked = directory.connect(PEER, reader).and_then(ask);
                Some(asked.map_or(Self::Unreachable(key), |socket| Self::Asked(key, socket)))
            }
            Self::Asked(key, ref socket) => match socket.receive() {
                Err(Errno::AGAIN | Errno::INTR) => Some(self),
                Ok(answer) if matches!(message::decode(&answer.bytes).1, Some(Reply::Done)) => None,
                _ => Some(Self::Unreachable(key)),
            },
            Self::Due(key, _) | Self::Unreachable(key) => owner.has_reader(key).then_some(self),
        }
    }
}

/// It looks for no signal, which would take the GIL: its caller may be inside torch's allocator.
pub fn recall_mappings(owner: &Owner) -> Result<()> {
    let (directory, readers) = (Directory::get()?, owner.readers());
    let mut left: Vec<_> = readers.into_iter().map(|(key, id)| Recall::Due(key, id)).collect();
    let deadline = Deadline::after(TIME_TO_DROP);
    loop {
        let all = left.into_iter().enumerate();
        left = all.filter_map(|(at, one)| one.advance(owner, directory, at < AT_ONCE)).collect();
        if left.is_empty() || deadline.left().is_zero() {
            return Ok(());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
