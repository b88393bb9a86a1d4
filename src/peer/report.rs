//! What a process says of itself when `cudashare ls` asks. It travels in a sealed memory file.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::cuda::{Place, Uuid};
use crate::lease::Lease;
use crate::memory::{Role, cache};
use crate::os::{Fd, pages};
use crate::owner::Owner;
use crate::wire::message::Mode;
use crate::wire::{Few, PeerId};
use crate::{Doing, Result};

const MAX_SIZE: u64 = 64 << 20;
const MAX_COMMAND: usize = 256;
/// A manifest's most GPUs, and the CPU. Summing is quadratic in their number.
const MAX_PLACES: usize = 257;

/// Bytes on each GPU, and on the CPU as `None`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemoryUse(pub Few<(Option<Uuid>, u64)>);

impl MemoryUse {
    pub fn add(&mut self, gpu: Option<Uuid>, bytes: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == gpu) {
            Some((_, sum)) => *sum = sum.saturating_add(bytes),
            None => self.0.push((gpu, bytes)),
        }
    }

    pub fn add_at(&mut self, place: Place, bytes: usize) {
        self.add(place.gpu().map(|gpu| gpu.uuid), bytes as u64);
    }

    pub fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|&(gpu, bytes)| self.add(gpu, bytes));
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().fold(0, |sum, &(_, bytes)| sum.saturating_add(bytes))
    }
}

/// What some of an owner's entries are.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    Tokens,
    Value(String),
    /// Versions of a name that were replaced or withdrawn.
    OldValues(String),
    Frames(String),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EntryReport {
    pub count: u64,
    pub memory: MemoryUse,
    /// What each reader holds of them. A reader of an earlier release does not say who it is.
    pub holders: BTreeMap<Option<PeerId>, MemoryUse>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReaderReport {
    pub id: Option<PeerId>,
    pub mode: Mode,
    /// Frames that it could receive now.
    pub behind: u64,
    pub dropped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChannelReport {
    pub name: String,
    pub depth: u32,
    pub closed: bool,
    pub sent: u64,
    pub frames_per_second: f64,
    pub slots: MemoryUse,
    pub readers: Vec<ReaderReport>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// In its own namespace.
    pub pid: u32,
    pub command: String,
    pub version: String,
    pub leases: u64,
    /// By the process that the segments came from.
    pub mapped: BTreeMap<PeerId, MemoryUse>,
    pub entries: BTreeMap<Subject, EntryReport>,
    pub channels: Vec<ChannelReport>,
}

/// The start of a process's command line. `process` is its directory in `/proc`.
pub fn command_of(process: impl std::fmt::Display) -> String {
    let line = std::fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
    let line = String::from_utf8_lossy(&line[..line.len().min(MAX_COMMAND)]);
    line.trim_end_matches('\0').replace('\0', " ")
}

impl Report {
    pub fn of_this_process(channels: Vec<ChannelReport>) -> Self {
        let mut mapped = BTreeMap::<_, MemoryUse>::new();
        cache::for_each(|segment| {
            if segment.role == Role::Imported {
                let memory = mapped.entry(segment.id.owner).or_default();
                memory.add_at(segment.place, segment.range.len());
            }
        });
        Self {
            pid: std::process::id(),
            command: command_of("self"),
            version: env!("CARGO_PKG_VERSION").into(),
            leases: Lease::count() as u64,
            mapped,
            entries: Owner::existing().map(Owner::entries).unwrap_or_default(),
            channels,
        }
    }

    pub fn to_file(&self) -> Result<Fd> {
        let bytes = postcard::to_stdvec(self).expect("a vector takes any report");
        let file = pages::create("cudashare-report", bytes.len())?;
        rustix::io::pwrite(&file, &bytes, 0).doing("write a report").map(|_| file)
    }

    /// `None` if it is not a report.
    pub fn from_file(file: &Fd) -> Option<Self> {
        let size = u64::try_from(rustix::fs::fstat(file).ok()?.st_size).ok()?.min(MAX_SIZE);
        pages::check(file, size as usize).ok()?;
        let mut bytes = vec![0; size as usize];
        rustix::io::pread(file, &mut bytes[..], 0).ok()?;
        postcard::from_bytes(&bytes).ok().filter(|report: &Self| report.places() <= MAX_PLACES)
    }

    fn places(&self) -> usize {
        let shared =
            self.entries.values().flat_map(|all| all.holders.values().chain([&all.memory]));
        let slots = self.channels.iter().map(|channel| &channel.slots);
        let sums = shared.chain(slots).chain(self.mapped.values()).flat_map(|memory| &memory.0);
        sums.map(|(place, _)| place).collect::<BTreeSet<_>>().len()
    }
}
