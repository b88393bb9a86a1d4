//! Objects that keep a framework's memory allocated, or its stream alive.

use std::sync::Arc;

use crate::os::{Local, Mutex};

/// Keeps a framework's memory allocated. Dropping it may take the GIL, so hold no lock then.
pub type KeepAlive = Box<dyn Send>;

/// Dropping the last clone may take the GIL. In a forked child it does nothing.
#[derive(Clone)]
pub struct SharedKeepAlive {
    _owner: Local<Arc<dyn Send + Sync>>,
}

impl SharedKeepAlive {
    pub fn new(owner: impl Send + 'static) -> Self {
        Self { _owner: Local::new(Arc::new(Mutex::new(owner))) }
    }
}
