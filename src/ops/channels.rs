//! The channels of the operators, which name one in every call and keep no handle.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};

use crate::channel::{DEFAULT_DEPTH, Frame, Reader, ReaderOptions, Writer};
use crate::os::{Deadline, Mutex, PerProcess};
use crate::share::TIME_TO_APPEAR;
use crate::tensor::Receiver;
use crate::wire::{Name, Pattern};
use crate::{Kind, Result};

fn readers() -> MutexGuard<'static, BTreeMap<Pattern, Arc<Reader>>> {
    static READERS: PerProcess<Mutex<BTreeMap<Pattern, Arc<Reader>>>> = PerProcess::new();
    READERS.get_or(Mutex::default).lock()
}

/// This process's writer of that name, whoever opened it, or else a new one.
pub fn writer(name: Name, depth: Option<i64>) -> Result<Writer> {
    let open = || match Writer::open(name.clone(), depth.unwrap_or(DEFAULT_DEPTH), None) {
        // Another thread may have come first.
        Err(error) if error.kind == Kind::NameTaken => Writer::find(&name).ok_or(error),
        other => other,
    };
    let writer = Writer::find(&name).map_or_else(open, Ok)?;
    if depth.is_some_and(|depth| depth != writer.depth() as i64) {
        bail!(
            InvalidArgument,
            "the writer of {name} is open already, with depth {}. Close it first.",
            writer.depth()
        );
    }
    Ok(writer)
}

/// The operators' reader of that name or pattern. A new one waits for its writer.
pub fn reader(
    name: Pattern,
    options: Option<ReaderOptions>,
    timeout: Option<f64>,
) -> Result<Arc<Reader>> {
    let known = readers().get(&name).cloned();
    let open = || -> Result<_> {
        let timeout = timeout.or(Some(TIME_TO_APPEAR));
        let new = Arc::new(Reader::open(vec![name.clone()], options.unwrap_or_default(), timeout)?);
        Ok(Arc::clone(readers().entry(name.clone()).or_insert_with(|| Arc::clone(&new))))
    };
    let reader = known.map_or_else(open, Ok)?;
    if options.is_some_and(|options| options != reader.options()) {
        bail!(
            InvalidArgument,
            "the reader of {name} is open already, with another mode or reconnect. Close it first."
        );
    }
    Ok(reader)
}

/// A `timeout` covers the wait for a writer to appear, too.
pub fn recv(name: Pattern, timeout: Option<f64>, receiver: &dyn Receiver) -> Result<Box<Frame>> {
    let deadline = Deadline::seconds("timeout", timeout)?;
    reader(name, None, timeout)?.recv(timeout.map(|_| deadline.left().as_secs_f64()), receiver)
}

/// Closes the reader and the writer of that name, as far as there are any.
pub fn close(name: &Pattern) -> Result<()> {
    let reader = readers().remove(name);
    reader.inspect(|reader| reader.close());
    name.exact().and_then(Writer::find).map_or(Ok(()), |writer| writer.close(Deadline::FOREVER))
}
