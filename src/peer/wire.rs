//! The messages on a connection. Each is one packet: a request number, then one of these.
//! Variants and fields are only ever appended.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::manifest::{PeerId, SegmentId};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The reader's wire version. Answered by `Welcome`.
    Hello { version: u32 },
    /// A segment's descriptors, from number `first` on. Answered by `Parts`.
    Parts { segment: SegmentId, first: u32 },
    /// The fence page of an earlier owner, now dead. Answered by `Fences`.
    Fences { owner: PeerId },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Refused {
        why: String,
    },
    /// Comes with the table, the fence page and this connection's hold cells.
    Welcome {
        version: u32,
        owner: PeerId,
    },
    /// Comes with one descriptor for each size.
    Parts {
        total: u32,
        sizes: Vec<u64>,
    },
    /// Comes with the page.
    Fences,
}

pub fn encode(number: u32, message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(&(number, message)).expect("a vector takes any message")
}

/// The request number, or 0, and the message if it is one that this release knows.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> (u32, Option<T>) {
    match postcard::take_from_bytes(bytes) {
        Ok((number, rest)) => (number, postcard::from_bytes(rest).ok()),
        Err(_) => (0, None),
    }
}
