//! With the `trace` feature, keeps the core's steps for each frame. Without it, does nothing.

use std::sync::Mutex;

/// `sent` with the time of the commit or `held` with the time of that, and the steps up to now.
type Note = (&'static str, u64, Vec<(&'static str, u64, u32)>);

static NOTES: Mutex<Vec<Note>> = Mutex::new(Vec::new());

pub fn note(_event: &'static str, _time: u64) {
    #[cfg(feature = "trace")]
    NOTES.lock().unwrap().push((_event, _time, cudashare::os::trace::noted::take()));
}

/// One Python literal to a line.
pub fn print() {
    NOTES.lock().unwrap().iter().for_each(|note| println!("{note:?}"));
}
