//! This process's socket in the directory, from its first need until the exit.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::directory::{Directory, PEER, beacon_of};
use super::{Service, Watched, upkeep};
use crate::Result;
use crate::memory::own_id;
use crate::os::{Deadline, Global, PerProcess, Socket, exit, shortage};

struct Listener(Socket);

/// `None` again once the exit has removed it.
static LISTENER: Global<Option<Arc<Listener>>> = Global::new();
static LISTENING: PerProcess<()> = PerProcess::new();

impl Watched for Listener {
    fn socket(&self) -> &Socket {
        &self.0
    }

    fn attend(self: Arc<Self>) -> bool {
        match self.0.accept() {
            Ok(socket) => _ = Service::get().map(|service| service.add_reader(socket)),
            Err(Errno::AGAIN) => {}
            // Out of descriptors. The connection stays queued, so do not spin on it.
            Err(_) => {
                shortage::relieve_soon();
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        true
    }
}

fn open(directory: &Directory) -> Result<Arc<Listener>> {
    let (service, listener) = (Service::get()?, Listener(directory.listen(PEER, own_id())?));
    let listener = Arc::new(listener);
    // A socket that is left behind would prove our death.
    let withdraw = |_: &_| directory.remove(&format!("{PEER}-{}", own_id()));
    service.watch(&listener, true).inspect_err(withdraw).map(|()| listener)
}

/// Gives this process its socket, unless it has one.
pub fn listen() -> Result<()> {
    let start = || {
        let directory = upkeep::start()?;
        *LISTENER.lock() = Some(open(directory)?);
        directory.beacons.set(beacon_of(own_id()), true);
        upkeep::SOCKETS.add(|| restore().unwrap_or(false));
        exit::register(remove_own_files);
        Ok(())
    };
    LISTENING.get_or_try(start).copied()
}

fn restore() -> Result<bool> {
    let (directory, mut listener) = (Directory::get()?, LISTENER.lock());
    let Some(old) = listener.as_mut().filter(|_| directory.lacks(PEER, own_id())) else {
        return Ok(true);
    };
    // Closing it would reset the connections in its queue, and tell their readers that we died.
    let drained = || Ok((!old.0.is_readable()).then_some(()));
    let is_drained = Deadline::after(Duration::from_millis(200)).until(drained)?.is_some();
    if is_drained {
        *old = open(directory)?;
    }
    Ok(is_drained)
}

/// The socket and the beacon go last, since others take a process without them for gone.
extern "C" fn remove_own_files() {
    let Some(Ok(directory)) = LISTENING.get().map(|()| Directory::get()) else {
        return exit::close_gates();
    };
    directory.own_link_names().iter().for_each(|link| directory.remove_link(link));
    exit::close_gates();
    // It stays open, for those who have connected.
    std::mem::forget(LISTENER.lock().take());
    directory.remove(&format!("{PEER}-{}", own_id()));
    directory.beacons.set(beacon_of(own_id()), false);
}
