//! Non-blocking Unix sockets that carry whole messages and descriptors.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::Fd;

/// Descriptors in one message. Linux allows 253.
pub const MAX_FILES: usize = 128;
const MAX_MESSAGE: usize = 4096;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

#[derive(Debug)]
pub struct Socket(Fd);

pub struct Message {
    pub bytes: Vec<u8>,
    pub files: Vec<Fd>,
    /// Descriptors were lost: there were too many, or this process may open no more.
    pub lost_files: bool,
}

impl Socket {
    fn new() -> Result<Self> {
        Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
            .map(Self)
    }

    pub fn listen(path: &Path) -> Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(socket)
    }

    /// Fails with `AGAIN` while the listener's queue is full.
    pub fn connect(path: &Path) -> Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }

    pub fn pair() -> Result<(Self, Self)> {
        Fd::open_with(|adopt| {
            let (a, b) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
            Ok((Self(adopt(a)), Self(adopt(b))))
        })
    }

    /// What a peer says is a socket. Sending to anything else fails, and never blocks.
    pub fn from_peer(file: Fd) -> Self {
        Self(file)
    }

    pub fn accept(&self) -> Result<Self> {
        Fd::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    pub fn send(&self, bytes: &[u8], files: &[BorrowedFd]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(Errno::TOOMANYREFS);
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, flags).map(drop)
    }

    /// Discards the messages that have arrived.
    pub fn drain(&self) {
        while net::recv(self, &mut [0], RecvFlags::DONTWAIT).is_ok_and(|(size, _)| size > 0) {}
    }

    /// The next message, cut off if it is too long. End-of-file reads as an empty one.
    pub fn receive(&self) -> Result<Message> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut files = Vec::new();
        let received = Fd::open_with(|adopt| {
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            let received = net::recvmsg(self, buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(fds) = message {
                    files.extend(fds.map(&mut *adopt));
                }
            }
            received
        })?;
        bytes.truncate(received.bytes);
        Ok(Message { bytes, files, lost_files: received.flags.contains(ReturnFlags::CTRUNC) })
    }

    fn poll(&self, events: PollFlags, timeout: Duration) -> PollFlags {
        let mut watched = [PollFd::new(self, events)];
        let _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
        watched[0].revents()
    }

    /// Sleeps until a message, end-of-file, a signal or the timeout.
    pub fn wait(&self, timeout: Duration) {
        self.poll(PollFlags::IN, timeout);
    }

    /// Whether a message, a connection or end-of-file is waiting.
    pub fn is_readable(&self) -> bool {
        !self.poll(PollFlags::IN, Duration::ZERO).is_empty()
    }

    /// Gives the other end its end-of-file, and still hears of that end's own.
    pub fn stop_sending(&self) {
        let _ = net::shutdown(self, net::Shutdown::Write);
    }

    /// Gives the other end its end-of-file now, after what was sent, and wakes a `wait` on this.
    pub fn hang_up(&self) {
        let _ = net::shutdown(self, net::Shutdown::Both);
    }

    /// The pid of the process that listens, unless its namespace cannot be seen from here.
    #[allow(unsafe_code)]
    pub fn peer_pid(&self) -> Option<u32> {
        // Rustix's own call cannot represent the 0 that stands for such a process.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (file, mut size) = (self.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        let to = (&raw mut peer).cast();
        // SAFETY: it writes at most `size` bytes.
        unsafe { libc::getsockopt(file, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut size) };
        (peer.pid > 0).then_some(peer.pid as u32)
    }

    pub fn is_closed(&self) -> bool {
        self.poll(PollFlags::empty(), Duration::ZERO).contains(PollFlags::HUP)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
