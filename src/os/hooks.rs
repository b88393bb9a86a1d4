//! Lets a later folder have an earlier one call it, with no import that points up.

use super::Global;

/// Functions that this process has registered. A forked child starts with none.
pub struct Hooks<F: 'static>(Global<Vec<F>>);

impl<F: Copy + Send> Hooks<F> {
    pub const fn none() -> Self {
        Self(Global::new())
    }

    pub fn add(&self, hook: F) {
        self.0.lock().push(hook);
    }

    /// No lock is held while they run.
    pub fn all(&self) -> impl Iterator<Item = F> {
        self.0.lock().clone().into_iter()
    }
}
