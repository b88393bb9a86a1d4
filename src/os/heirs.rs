//! Tells whether a child that was forked since some moment still runs this program.
//!
//! Each child inherits the writing end of a pipe, until it exits or runs another program.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Fd;
use crate::{Doing, Result};

pub struct Heirs {
    reading: Fd,
    /// No `Fd`, which a child would close.
    writing: Option<OwnedFd>,
}

impl Heirs {
    pub fn from_now() -> Result<Self> {
        let (reading, writing) = std::io::pipe().doing("make a pipe")?;
        Ok(Self {
            reading: Fd::open(|| Ok::<_, crate::Error>(reading.into()))?,
            writing: Some(writing.into()),
        })
    }

    /// Children that are forked after the first call do not count.
    pub fn any(&mut self) -> bool {
        self.writing = None;
        let mut watched = [PollFd::new(&self.reading, PollFlags::empty())];
        let _ = poll(&mut watched, Some(&Timespec::default()));
        !watched[0].revents().contains(PollFlags::HUP)
    }
}
