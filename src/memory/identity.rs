//! This process's name, which every segment of its own bears.

use crate::os::PerProcess;
use crate::wire::PeerId;

/// This process's name among its peers.
pub fn own_id() -> PeerId {
    static ID: PerProcess<PeerId> = PerProcess::new();
    *ID.get_or(random_id)
}

pub fn random_id() -> PeerId {
    let mut id = [0; 16];
    let fill = || rustix::rand::getrandom(&mut id[..], rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(fill).expect("Linux has had getrandom since 3.17");
    PeerId(id)
}
