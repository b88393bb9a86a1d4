//! Lets a later folder have an earlier one call it, with no import that points up.

use super::{Mutex, PerProcess};

/// Functions that this process has registered. A forked child starts with none.
pub struct Hooks<F: 'static>(PerProcess<Mutex<Vec<F>>>);

impl<F: Copy + Send> Hooks<F> {
    pub const fn none() -> Self {
        Self(PerProcess::new())
    }

    pub fn add(&self, hook: F) {
        self.0.get_or(Mutex::default).lock().push(hook);
    }

    /// No lock is held while they run.
    pub fn all(&self) -> impl Iterator<Item = F> {
        self.0.get().map(|all| all.lock().clone()).into_iter().flatten()
    }
}
