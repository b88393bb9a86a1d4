//! Sends an answer, or says why it could not.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;

use crate::os::Socket;
use crate::wire::{Reply, message};
use crate::{Doing, Error};

/// Returns whether it was sent. A reader that does not read its replies loses them.
pub fn reply(socket: &Socket, number: u32, answer: &Reply, files: &[BorrowedFd]) -> bool {
    let sent = socket.send(&message::encode(number, answer), files);
    if let Err(error @ Errno::TOOMANYREFS) = sent
        && let Err(Error { message: why, .. }) = Err::<(), _>(error).doing("send descriptors")
    {
        let _ = socket.send(&message::encode(number, &Reply::Refused { why }), &[]);
    }
    sent.is_ok()
}
