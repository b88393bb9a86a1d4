//! The channels of the operators, which name one in every call and keep no handle.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::results::Wanted;
use crate::Result;
use crate::frontend::{Frame, Reader, ReaderOptions, TIME_TO_APPEAR, Target, Writer};
use crate::os::{Deadline, Global};
use crate::wire::{Name, Pattern};

static READERS: Global<BTreeMap<Pattern, (Arc<Reader>, ReaderOptions)>> = Global::new();

pub fn open_writer(name: Name, depth: i64) -> Result<()> {
    let found = Writer::find_or_open(name.clone(), depth)?.core()?.0.page.depth();
    if found as i64 != depth {
        bail!(
            InvalidArgument,
            "the writer of {name} is open already, with depth {found}. Close it first."
        );
    }
    Ok(())
}

/// The operators' reader of that name or pattern. A new one waits for its writer.
pub fn reader(
    name: Pattern,
    options: Option<ReaderOptions>,
    timeout: Option<f64>,
) -> Result<Arc<Reader>> {
    let known = READERS.lock().get(&name).cloned();
    let open = || -> Result<_> {
        let (options, timeout) = (options.unwrap_or_default(), timeout.or(Some(TIME_TO_APPEAR)));
        let new = (Arc::new(Reader::open(vec![name.clone()], options, timeout)?), options);
        Ok(READERS.lock().entry(name.clone()).or_insert_with(|| new.clone()).clone())
    };
    let (reader, opened_with) = known.map_or_else(open, Ok)?;
    if options.is_some_and(|options| options != opened_with) {
        bail!(
            InvalidArgument,
            "the reader of {name} is open already, with another mode or reconnect. Close it first."
        );
    }
    Ok(reader)
}

/// A `timeout` covers the wait for a writer to appear, too.
pub fn recv(name: Pattern, timeout: Option<f64>, target: &Target<Wanted>) -> Result<Box<Frame>> {
    let deadline = Deadline::seconds("timeout", timeout)?;
    reader(name, None, timeout)?.recv(timeout.map(|_| deadline.left().as_secs_f64()), target)
}

/// Closes the reader and the writer of that name, as far as there are any.
pub fn close(name: &Pattern) -> Result<()> {
    let reader = READERS.lock().remove(name);
    reader.inspect(|(reader, _)| reader.close());
    name.exact().and_then(Writer::find).map_or(Ok(()), |writer| writer.close())
}
