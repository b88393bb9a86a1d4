//! Which frames a reader gets, where, and how it waits for them.

use std::time::Duration;

use crate::Result;
use crate::cuda::Place;
use crate::wire::Mode;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReaderOptions {
    pub mode: Mode,
    /// Only finished frames are returned.
    pub host_wait: bool,
    pub reconnect: bool,
    /// Frames are copied there if they are elsewhere.
    pub device: Option<Place>,
    pub spin: Duration,
}

impl Default for ReaderOptions {
    fn default() -> Self {
        let spin = Duration::from_micros(50);
        Self { mode: Mode::All, host_wait: false, reconnect: false, device: None, spin }
    }
}

impl ReaderOptions {
    pub fn mode(text: &str) -> Result<Mode> {
        match text {
            "all" => Ok(Mode::All),
            "queue" => Ok(Mode::Queue),
            "latest" => Ok(Mode::Latest),
            _ => bail!(InvalidArgument, r#"mode must be "all", "queue" or "latest", not {text:?}"#),
        }
    }

    /// The CPU has no stream to order, so a frame that is copied to it is waited for as well.
    pub fn finishes(self) -> bool {
        self.host_wait || self.device == Some(Place::Host)
    }
}
