//! A connection to an owner's socket, on which we ask and it answers.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::io::Errno;

use super::{Directory, PEER};
use crate::os::{Deadline, Fd, Mutex, SIGNAL_INTERVAL, Socket, check_signals};
use crate::wire::{PeerId, Reply, Request, message};
use crate::{Doing, Error, Result};

/// Even with `timeout=0`, which means "do not wait for a name", an owner gets this long to answer.
pub const TIME_TO_ANSWER: Duration = Duration::from_millis(500);

pub fn owner_gone() -> Error {
    error!(
        NotFound,
        "the process that shared this has exited, and its unopened tokens ended with it. Have it \
         call cudashare.wait_opened() before it exits."
    )
}

fn no_answer() -> Error {
    error!(
        Timeout,
        "the process that shared this did not answer in time. It may be stopped, or out of file \
         descriptors. The call has not spent anything: try again, or give a longer timeout."
    )
}

pub fn bad_answer() -> Error {
    error!(
        Protocol,
        "the process that shared this gave an answer that makes no sense. It is faulty."
    )
}

/// Requests and their replies, one at a time.
pub struct RequestSocket {
    pub socket: Socket,
    last_number: Mutex<u32>,
}

impl RequestSocket {
    /// `NotFound` means that there is no sign of that process.
    pub fn to(owner: PeerId, deadline: Deadline) -> Result<Self> {
        let directory = Directory::get()?;
        let connect = || match directory.connect(PEER, owner) {
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::NOENT) if directory.has_sign_of(owner) => Ok(None),
            Err(Errno::NOENT | Errno::CONNREFUSED) => Err(owner_gone()),
            other => other.map(Some).doing(format_args!("connect to a socket in {directory}")),
        };
        let late = || match directory.lacks(PEER, owner) {
            true => no_answer().and(format_args!("Its socket was removed from {directory}.")),
            false => no_answer(),
        };
        let socket = deadline.at_least(TIME_TO_ANSWER).until(connect)?.ok_or_else(late)?;
        Ok(Self { socket, last_number: Mutex::default() })
    }

    pub fn ask(
        &self,
        request: &Request,
        files: &[BorrowedFd],
        deadline: Deadline,
    ) -> Result<(Reply, Vec<Fd>)> {
        let deadline = deadline.at_least(TIME_TO_ANSWER);
        let mut number =
            deadline.until(|| Ok(self.last_number.try_lock()))?.ok_or_else(no_answer)?;
        *number = number.wrapping_add(1).max(1);
        match self.socket.send(&message::encode(*number, request), files) {
            Err(Errno::PIPE | Errno::CONNRESET) => return Err(owner_gone()),
            Err(Errno::AGAIN) => return Err(no_answer()),
            other => other.doing("send a request")?,
        }
        loop {
            self.socket.wait(deadline.left().min(SIGNAL_INTERVAL));
            if let Some(reply) = self.reply_to(*number)? {
                return Ok(reply);
            }
            check_signals()?;
            if deadline.left().is_zero() {
                return Err(no_answer());
            }
        }
    }

    /// Waits for any answer on a new connection, until the deadline or for as long as it is
    /// `wanted`. Descriptors that are sent to a stopped process stay in flight, even if we hang up.
    pub fn ping(&self, deadline: Deadline, wanted: impl Fn() -> bool) -> Result<()> {
        let deadline = deadline.at_least(TIME_TO_ANSWER);
        // If that fails, the end of the connection follows, and the next request finds it.
        let _ = self.socket.send(&message::encode(0, &Request::Ping), &[]);
        loop {
            self.socket.wait(deadline.left().min(5 * SIGNAL_INTERVAL));
            if !matches!(self.socket.receive(), Err(Errno::AGAIN | Errno::INTR)) {
                return Ok(());
            }
            check_signals()?;
            if deadline.left().is_zero() || !wanted() {
                return Err(no_answer());
            }
        }
    }

    fn reply_to(&self, asked: u32) -> Result<Option<(Reply, Vec<Fd>)>> {
        let message = match self.socket.receive() {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(Errno::CONNRESET) => return Err(owner_gone()),
            other => other.doing("receive a reply")?,
        };
        match message::decode(&message.bytes) {
            _ if message.bytes.is_empty() && self.socket.is_closed() => Err(owner_gone()),
            // The late answer to a request that timed out.
            (number, Some(_)) if number != asked => Ok(None),
            (_, Some(Reply::Refused { why })) => {
                bail!(Protocol, "the process that shared this refused a request: {why:?}")
            }
            (_, Some(_)) if message.lost_files => Err(Errno::MFILE).doing("receive descriptors"),
            (_, Some(reply)) => Ok(Some((reply, message.files))),
            (_, None) => Err(bad_answer()),
        }
    }
}
