//! A reader's connection to one channel. Slots arrive on it, and its end tells of the writer's.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;

use super::ReaderOptions;
use crate::channel::pages::{DEPTHS, ReaderBell, RingPage, SEATS};
use crate::channel::upstream::Upstream;
use crate::memory::{Part, Segment, own_id};
use crate::os::{Deadline, Fd, Mutex, Socket, shortage};
use crate::peer::{RequestSocket, Service, Watched, bad_answer};
use crate::protocol::{FencePage, Progress, Seat};
use crate::wire::{Fence, PeerId, Reply, Request, message};
use crate::{Doing, Result};

/// Notices in one turn, so that a faulty writer cannot keep the service thread.
const NOTICES_AT_ONCE: usize = 1024;
/// No sound writer has so many segments. Those beyond can still be asked for.
const MAX_SLOTS: usize = 1 << 14;

enum ReceivedSlot {
    Sent(Part),
    /// It stays mapped until the writer retires it, however seldom frames come.
    Mapped(Option<Arc<Segment>>),
}

pub fn duplicate(Part { file, size }: &Part) -> Result<Part> {
    let file = Fd::open(|| file.as_fd().try_clone_to_owned()).doing("copy a descriptor")?;
    Ok(Part { file, size: *size })
}

/// What a reader brings to each writer that it joins.
pub struct ReaderSetup {
    pub options: ReaderOptions,
    pub bell: Arc<ReaderBell>,
    pub bell_file: Fd,
    /// Relaxed: the bell's fences order it.
    pub closed: AtomicBool,
}

impl ReaderSetup {
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }
}

pub struct WriterConnection {
    socket: Socket,
    pub page: RingPage,
    seat: usize,
    bell: Arc<ReaderBell>,
    /// By serial number.
    slots: Mutex<BTreeMap<u64, ReceivedSlot>>,
    /// Locked after `slots`. No stream waits on these pages, so dropping one calls no driver.
    upstream: Mutex<Upstream<FencePage>>,
    hung_up: AtomicBool,
    /// Why the writer gave up, if it said.
    pub failure: OnceLock<String>,
}

impl WriterConnection {
    /// Returns it with the number of its first frame, or `None` if that writer has closed.
    pub fn join(
        (requests, channel): (RequestSocket, u64),
        ReaderSetup { options, bell, bell_file, .. }: &ReaderSetup,
        deadline: Deadline,
    ) -> Result<Option<(Arc<Self>, u64)>> {
        let join = Request::Join { channel, mode: options.mode, reader: Some(own_id()) };
        let (reply, files) =
            requests.ask(&join, &[bell_file.as_fd(), bell.poke.as_fd()], deadline)?;
        let (page, seat, first) = match (reply, &files[..]) {
            (Reply::Gone, _) => return Ok(None),
            (Reply::Joined { depth, seat, first }, [ring, ..])
                if DEPTHS.contains(&depth) && (seat as usize) < SEATS =>
            {
                (RingPage::open(ring, depth)?, seat as usize, first)
            }
            _ => return Err(bad_answer()),
        };
        let (bell, (slots, upstream, hung_up, failure)) = (Arc::clone(bell), Default::default());
        let socket = requests.socket;
        let connection =
            Arc::new(Self { socket, page, seat, bell, slots, upstream, hung_up, failure });
        Service::get()?.watch(&connection, true)?;
        Ok(Some((connection, first)))
    }

    pub fn seat(&self) -> &Seat {
        self.page.seat(self.seat)
    }

    /// If it has, the ring shows all that the writer ever sent.
    pub fn has_hung_up(&self) -> bool {
        // Acquire pairs with the store in `attend`.
        self.hung_up.load(Ordering::Acquire)
    }

    /// Handles the notices that have come. Returns false at the end of the connection.
    fn listen(&self, slots: &mut BTreeMap<u64, ReceivedSlot>) -> bool {
        for _ in 0..NOTICES_AT_ONCE {
            let mut message = match self.socket.receive() {
                Ok(message) if !message.bytes.is_empty() => message,
                // A reset is reported once, ahead of the messages that are still there.
                Err(Errno::CONNRESET | Errno::INTR) => continue,
                other => return other.is_err(),
            };
            if message.lost_files {
                shortage::relieve_soon();
            }
            match message::decode(&message.bytes).1 {
                Some(Reply::Slots { retired, added }) => {
                    retired.iter().for_each(|serial| _ = slots.remove(serial));
                    let room = MAX_SLOTS.saturating_sub(slots.len());
                    let part = |file, size| ReceivedSlot::Sent(Part { file, size: size as usize });
                    let mut files = message.files.into_iter();
                    // One whose descriptor was lost is asked for, and then kept like the others.
                    let mut slot =
                        |size| files.next().map_or(ReceivedSlot::Mapped(None), |f| part(f, size));
                    slots.extend(
                        added.into_iter().take(room).map(|(serial, size)| (serial, slot(size))),
                    );
                    self.seat().heard.fetch_add(1, Ordering::Relaxed);
                }
                Some(Reply::Upstream { owner }) => {
                    if let Some(Ok(page)) = message.files.pop().map(|f| FencePage::open(owner, f)) {
                        self.upstream.lock().add(owner, page);
                    }
                }
                Some(Reply::Failed { why }) => _ = self.failure.set(why),
                _ => {}
            }
        }
        true
    }

    /// The descriptor of a slot, if the writer has sent it. It is kept until the slot is mapped,
    /// since a writer that has ended cannot send it again.
    pub fn part(&self, serial: u64) -> Result<Option<Part>> {
        let mut slots = self.slots.lock();
        self.listen(&mut slots);
        let Some(ReceivedSlot::Sent(part)) = slots.get(&serial) else { return Ok(None) };
        duplicate(part).map(Some)
    }

    /// Whether an earlier owner's fence is known to have passed.
    pub fn has_passed(&self, owner: PeerId, fence: Fence) -> bool {
        let progress = || self.upstream.lock().get(owner).map(|page| page.progress(fence));
        let after_notices = || {
            self.listen(&mut self.slots.lock());
            progress()
        };
        progress().or_else(after_notices) == Some(Progress::Finished)
    }

    pub fn keep_mapped(&self, segment: &Arc<Segment>) {
        if let Some(slot) = self.slots.lock().get_mut(&segment.id.serial)
            && !matches!(slot, ReceivedSlot::Mapped(Some(_)))
        {
            *slot = ReceivedSlot::Mapped(Some(Arc::clone(segment)));
        }
    }

    /// Lets go of the slots, and lets the writer let go, if there is no frame left to come.
    pub fn leave_if_drained(&self) {
        let (hung_up, head) = (self.has_hung_up(), self.page.ring().head());
        if (hung_up || head.closed) && self.seat().cursor() >= head.sent {
            self.socket.hang_up();
            self.slots.lock().clear();
        }
    }
}

impl Watched for WriterConnection {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn attend(self: Arc<Self>) -> bool {
        let open = self.listen(&mut self.slots.lock());
        if !open {
            self.hung_up.store(true, Ordering::Release);
            // Its fence also orders the flag before the look at the cursor.
            self.bell.ring();
            self.leave_if_drained();
        }
        open
    }
}
