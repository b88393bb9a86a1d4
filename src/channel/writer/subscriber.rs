//! One reader, as its writer knows it.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::slots::SlotSet;
use crate::channel::pages::{ReaderBell, RingPage};
use crate::os::{Fd, MAX_FILES};
use crate::peer::Watched;
use crate::wire::{Mode, PeerId, ReaderReport, Reply, message};

pub struct Subscriber {
    /// It keeps a closed channel's last frames there to be drained.
    pub connection: Arc<dyn Watched>,
    pub mode: Mode,
    pub id: Option<PeerId>,
    pub seat: usize,
    /// The frame that it started at.
    pub first: u64,
    pub bell: ReaderBell,
    pub told: SentSlots,
}

/// What a reader has been sent of the slots.
#[derive(Default)]
pub struct SentSlots {
    segments: BTreeSet<u64>,
    version: u64,
    notices: u64,
    /// Retired segments that it may still have.
    unheard: usize,
}

impl Subscriber {
    /// Frames that it can no longer get count as dropped, also while it is stopped.
    pub fn describe(&self, page: &RingPage, sent: u64) -> ReaderReport {
        let (seat, Self { id, mode, first, .. }) = (page.seat(self.seat), self);
        let oldest = page.ring().wanted(sent, *mode == Mode::Latest);
        let next = seat.cursor().max(oldest).min(sent);
        let received = seat.received.load(Ordering::Relaxed);
        let dropped = next.saturating_sub(*first).saturating_sub(received);
        ReaderReport { id: *id, mode: *mode, behind: sent - next, dropped }
    }

    pub fn introduce(&self, owner: PeerId, fences: &Fd) {
        let notice = message::encode(0, &Reply::Upstream { owner });
        let _ = self.connection.socket().send(&notice, &[fences.as_fd()]);
    }

    /// Sends the descriptors of new slots ahead of their frames, so that the reader can drain
    /// them after this process is gone. A descriptor pins its memory, so a reader that does not
    /// listen gets no more of them, except at the `last` time. It can ask for what it lacks.
    pub fn tell(&mut self, slots: &SlotSet, page: &RingPage, last: bool) {
        let (told, socket) = (&mut self.told, self.connection.socket());
        if told.version == slots.version {
            return;
        }
        if page.seat(self.seat).heard.load(Ordering::Relaxed) == told.notices {
            told.unheard = 0;
        }
        let live = slots.segments();
        loop {
            let retired = told.segments.iter().copied().filter(|serial| !live.contains_key(serial));
            let retired: Vec<_> = retired.take(MAX_FILES).collect();
            let listens = last || told.unheard <= page.depth();
            let new = live.iter().filter(|(serial, _)| listens && !told.segments.contains(serial));
            let (added, files): (Vec<_>, Vec<_>) = new
                .map(|(&serial, segment)| (serial, &segment.parts[0]))
                .map(|(serial, part)| ((serial, part.size as u64), part.file.as_fd()))
                .take(MAX_FILES)
                .unzip();
            if retired.is_empty() && added.is_empty() {
                told.version = if listens { slots.version } else { told.version };
                return;
            }
            let notice = Reply::Slots { retired: retired.clone(), added: added.clone() };
            if socket.send(&message::encode(0, &notice), &files).is_err() {
                return;
            }
            told.notices += 1;
            told.unheard += retired.len();
            told.segments.retain(|serial| !retired.contains(serial));
            told.segments.extend(added.iter().map(|&(serial, _)| serial));
        }
    }
}
