//! Followers, whose tensors arrive as any other value does.

use super::{Format, OpenOptions, Target};
use crate::os::Local;
use crate::tensor::Opened;
use crate::wire::Name;
use crate::{Result, follow};

pub struct Follower(Local<follow::Updater>);

impl Follower {
    pub fn new(name: &Name, copies: bool) -> Result<Self> {
        follow::Updater::new(name, copies).map(Local::new).map(Self)
    }

    pub fn steps(&self) -> Result<&follow::Updater> {
        self.0.get("follower")
    }

    pub fn tensors(&self, options: OpenOptions, target: &Target<impl Format>) -> Result<Opened> {
        target.adopt(self.steps()?.tensors(options, target), |opened| opened)
    }
}
