//! The thread that answers readers and notices deaths. It never blocks on a peer.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::wire::{self, Reply, Request};
use super::{Link, Owner};
use crate::manifest::WIRE_VERSION;
use crate::memory::cache;
use crate::os::socket::{MOST_FILES, Socket};
use crate::os::{Fd, Mutex, PerProcess, singleton, thread};
use crate::{Doing, Result, fence};

enum Party {
    Listener(Socket),
    /// It is never hung up on, whatever it sends, since end-of-file would tell it that we died.
    Reader {
        socket: Socket,
        welcomed: bool,
    },
    /// Watched for its death alone: whoever asks it something reads the answer.
    Owner(Weak<Link>),
}

pub struct Service {
    epoll: Fd,
    parties: Mutex<BTreeMap<u64, Party>>,
    next_key: AtomicU64,
}

impl Service {
    pub fn get() -> Result<&'static Self> {
        static SERVICE: PerProcess<Arc<Service>> = PerProcess::new();
        let start = || {
            singleton::claim()?;
            let epoll = Fd::open(|| epoll::create(CreateFlags::CLOEXEC)).doing("make an epoll")?;
            let service = Arc::new(Self { epoll, parties: Mutex::default(), next_key: 0.into() });
            let running = Arc::clone(&service);
            thread::spawn("cudashare-serve", move || running.run()).map(|_| service)
        };
        SERVICE.get_or_try(start).map(Arc::as_ref)
    }

    /// Has epoll report the socket. The party must be inserted before the lock is released.
    fn enrol(&self, socket: &Socket, events: EventFlags) -> Result<u64> {
        // Relaxed: only uniqueness matters.
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        epoll::add(&self.epoll, socket, EventData::new_u64(key), events).doing("watch a socket")?;
        Ok(key)
    }

    pub fn listen(&self, socket: Socket) -> Result<()> {
        let mut parties = self.parties.lock();
        parties.insert(self.enrol(&socket, EventFlags::IN)?, Party::Listener(socket));
        Ok(())
    }

    pub fn watch(&self, link: &Arc<Link>) -> Result<()> {
        let mut parties = self.parties.lock();
        parties.retain(|_, party| !matches!(party, Party::Owner(link) if link.strong_count() == 0));
        // epoll reports a hang-up unasked.
        let key = self.enrol(&link.channel.socket, EventFlags::ONESHOT | EventFlags::HUP)?;
        parties.insert(key, Party::Owner(Arc::downgrade(link)));
        Ok(())
    }

    fn run(&self) {
        let mut events = [MaybeUninit::uninit(); 64];
        loop {
            let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, None) else {
                // A debugger or SIGCONT interrupted it, or someone closed our descriptor.
                std::thread::sleep(Duration::from_millis(1));
                continue;
            };
            for event in ready {
                let key = event.data.u64();
                let party = self.parties.lock().remove(&key);
                let party = party.and_then(|party| self.attend(key, party, event.flags));
                self.parties.lock().extend(party.map(|party| (key, party)));
            }
        }
    }

    /// Returns the party if it is still there.
    fn attend(&self, key: u64, mut party: Party, events: EventFlags) -> Option<Party> {
        match &mut party {
            Party::Listener(listener) => self.accept(listener),
            Party::Reader { socket, .. } if events.contains(EventFlags::HUP) => {
                let _ = epoll::delete(&self.epoll, socket);
                Owner::existing()?.reader_died(key);
                return None;
            }
            Party::Reader { socket, .. } if events.contains(EventFlags::RDHUP) => {
                // It will ask nothing more, but lives on and may hold memory.
                let _ =
                    epoll::modify(&self.epoll, socket, EventData::new_u64(key), EventFlags::HUP);
            }
            Party::Reader { socket, welcomed } => answer(key, socket, welcomed),
            Party::Owner(link) => {
                link.upgrade()?.owner_died();
                return None;
            }
        }
        Some(party)
    }

    fn accept(&self, listener: &Socket) {
        match listener.accept() {
            Ok(socket) => {
                if let Ok(key) = self.enrol(&socket, EventFlags::IN | EventFlags::RDHUP) {
                    self.parties.lock().insert(key, Party::Reader { socket, welcomed: false });
                }
            }
            Err(Errno::AGAIN) => {}
            // Out of descriptors. The connection stays queued, so do not spin on it.
            Err(_) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

fn answer(key: u64, socket: &Socket, welcomed: &mut bool) {
    let Ok(message) = socket.receive() else { return };
    let (number, request) = wire::decode(&message.bytes);
    // A reader that does not read its replies loses them.
    let send = |reply: Reply, files: &[BorrowedFd]| {
        let _ = socket.send(&wire::encode(number, &reply), files);
    };
    let refuse = |why: &str| send(Reply::Refused { why: why.into() }, &[]);
    match (request, Owner::existing()) {
        (Some(Request::Hello { version: WIRE_VERSION.. }), Some(owner)) if !*welcomed => {
            match owner.admit(key) {
                Ok(holds) => {
                    *welcomed = true;
                    let files = [owner.table.file(), &owner.signals.page.file, holds.file()];
                    let welcome = Reply::Welcome { version: WIRE_VERSION, owner: owner.id };
                    send(welcome, &files.map(Fd::as_fd));
                }
                Err(error) => refuse(&error.message),
            }
        }
        (Some(Request::Parts { segment, first }), _) => {
            match cache::get(segment, false).or_else(|| cache::get(segment, true)) {
                Some(segment) => {
                    let parts = segment.parts.iter().skip(first as usize).take(MOST_FILES);
                    let (files, sizes): (Vec<_>, _) =
                        parts.map(|part| (part.file.as_fd(), part.size as u64)).unzip();
                    send(Reply::Parts { total: segment.parts.len() as u32, sizes }, &files);
                }
                None => refuse("it has no such segment"),
            }
        }
        (Some(Request::Fences { owner }), _) => match fence::file_of(owner) {
            Some(file) => send(Reply::Fences, &[file.as_fd()]),
            None => refuse("it has no such fence page"),
        },
        _ => refuse("it did not understand the request, or did not expect it"),
    }
}
