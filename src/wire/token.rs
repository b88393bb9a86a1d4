//! Tokens: `cudashare:VERSION:` and the URL-safe base64 of 33 bytes.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};

use crate::Result;

const TOKEN_VERSION: u32 = 1;
pub const PREFIX: &str = "cudashare:";
const BYTES: usize = 33;
const CHARACTERS: usize = BYTES / 3 * 4;

/// A process, by a random number: pids repeat across containers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeerId(#[serde(with = "serde_bytes")] pub [u8; 16]);

impl PeerId {
    pub fn parse(hex: &str) -> Option<Self> {
        u128::from_str_radix(hex, 16).ok().map(|id| Self(id.to_be_bytes()))
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// One use of an entry in an owner's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId {
    pub owner: PeerId,
    pub index: u32,
    pub generation: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub entry: EntryId,
    /// Tells the owner's directory from others, to explain why an owner cannot be found.
    pub directory: u32,
}

impl Token {
    /// Reads a token with no white space around it.
    pub fn parse(text: &str) -> Result<Self> {
        const REMEDY: &str = "Pass the whole string that share() returned, unchanged.";
        let Some(rest) = text.strip_prefix(PREFIX) else {
            bail!(BadToken, "this is not a token: it does not start with {PREFIX:?}. {REMEDY}");
        };
        let (version, payload) = rest.split_once(':').unwrap_or((rest, ""));
        match version.parse() {
            Ok(TOKEN_VERSION) if version.len() == 1 => {}
            Ok(later) if later > TOKEN_VERSION && rest.contains(':') => bail!(
                Protocol,
                "this token is of wire version {later}, and this cudashare speaks version \
                 {TOKEN_VERSION}. Upgrade cudashare in this process."
            ),
            _ if rest.is_empty() => {}
            _ => bail!(BadToken, "this token is damaged: it has no version number. {REMEDY}"),
        }
        let (has, needs) = (payload.len(), CHARACTERS);
        if has < needs {
            let lost = PREFIX.len() + 2 + needs - text.len();
            bail!(BadToken, "this token is cut off: it lacks {lost} of its characters. {REMEDY}");
        }
        if has > needs {
            bail!(BadToken, "this token is {} bytes too long. {REMEDY}", has - needs);
        }
        let mut bytes = [0; BYTES];
        let decoded = BASE64.decode_slice(payload, &mut bytes).is_ok();
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        if !decoded || word(29) != crc32fast::hash(&bytes[..29]) {
            bail!(BadToken, "this token is damaged: its checksum does not match. {REMEDY}");
        }
        let owner = PeerId(std::array::from_fn(|i| bytes[i]));
        let entry = EntryId { owner, index: word(16), generation: word(20) };
        Ok(Self { entry, directory: word(24) })
    }

    /// Whether a whole token lies somewhere within `text`.
    pub fn lies_within(text: &str) -> bool {
        let candidate =
            text.find(PREFIX).and_then(|at| text[at..].get(..PREFIX.len() + 2 + CHARACTERS));
        candidate.is_some_and(|candidate| Self::parse(candidate).is_ok())
    }

    pub fn text(&self) -> String {
        // Byte 28 is spare: written as zero, and ignored.
        let mut bytes = [0; BYTES];
        bytes[..16].copy_from_slice(&self.entry.owner.0);
        for (at, word) in
            [(16, self.entry.index), (20, self.entry.generation), (24, self.directory)]
        {
            bytes[at..at + 4].copy_from_slice(&word.to_le_bytes());
        }
        let checksum = crc32fast::hash(&bytes[..29]);
        bytes[29..].copy_from_slice(&checksum.to_le_bytes());
        let mut text = String::with_capacity(64);
        text.extend([PREFIX, const { ["0:", "1:"][TOKEN_VERSION as usize] }]);
        BASE64.encode_string(bytes, &mut text);
        text
    }
}
