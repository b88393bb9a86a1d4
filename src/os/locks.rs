//! Locks on single bytes of a file. They belong to a descriptor, and end with it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;

use super::Fd;

#[derive(Clone, Copy)]
pub enum Lock {
    None = libc::F_UNLCK as isize,
    Shared = libc::F_RDLCK as isize,
    Alone = libc::F_WRLCK as isize,
}

fn call(file: &Fd, command: i32, lock: Lock, bytes: Range<u64>) -> Result<libc::flock, Errno> {
    let (l_start, l_len) = (bytes.start as i64, (bytes.end - bytes.start) as i64);
    let mut lock = libc::flock { l_type: lock as i16, l_whence: 0, l_start, l_len, l_pid: 0 };
    // SAFETY: both commands read and write one `flock`.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &mut lock) } {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
        _ => Ok(lock),
    }
}

/// Never blocks. False if another descriptor's lock is in the way.
pub fn set(file: &Fd, lock: Lock, byte: u64) -> Result<bool, Errno> {
    match call(file, libc::F_OFD_SETLK, lock, byte..byte + 1) {
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
        other => other.map(|_| true),
    }
}

/// One of those bytes that another descriptor has locked.
pub fn find(file: &Fd, bytes: Range<u64>) -> Option<u64> {
    let found = (!bytes.is_empty()).then(|| call(file, libc::F_OFD_GETLK, Lock::Alone, bytes))?;
    found.ok().filter(|lock| lock.l_type != Lock::None as i16).map(|lock| lock.l_start as u64)
}
