//! Asks every process in the directory for its report, all at once.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::io::Errno;
use serde::Serialize;

use crate::Result;
use crate::os::{Deadline, Socket};
use crate::peer::{Directory, PEER, report};
use crate::wire::{PeerId, Reply, Report, Request, message};

const TIME_TO_ANSWER: Duration = Duration::from_millis(500);
/// Each takes a descriptor.
const AT_ONCE: usize = 256;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Running,
    /// It is stopped, or cannot be reached.
    NoAnswer,
    /// It runs an earlier release, or is faulty.
    NoReport,
}

pub struct Answer {
    /// In this process's namespace, if it is visible there.
    pub pid: Option<u32>,
    pub report: Result<Report, Presence>,
}

/// `None` if the process has ended meanwhile.
fn collect(socket: Socket, deadline: Deadline) -> Option<Answer> {
    socket.wait(deadline.left());
    let report = match socket.receive() {
        Err(Errno::AGAIN | Errno::INTR) => Err(Presence::NoAnswer),
        Ok(message) if !message.bytes.is_empty() => {
            match (message::decode(&message.bytes).1, &message.files[..]) {
                (Some(Reply::Report), [file]) => report::from_file(file).ok_or(Presence::NoReport),
                _ => Err(Presence::NoReport),
            }
        }
        _ => return None,
    };
    Some(Answer { pid: socket.peer_pid(), report })
}

/// The dead are left out.
pub fn everyone(directory: &Directory) -> Result<BTreeMap<PeerId, Answer>> {
    let ids: Vec<_> = directory.list(PEER)?.iter().filter_map(|id| PeerId::parse(id)).collect();
    let (mut answers, request) = (BTreeMap::new(), message::encode(1, &Request::Report));
    for ids in ids.chunks(AT_ONCE) {
        let mut asked = Vec::new();
        for &id in ids {
            let socket = directory.connect(PEER, id);
            match socket.and_then(|socket| socket.send(&request, &[]).map(|()| socket)) {
                Ok(socket) => asked.push((id, socket)),
                Err(Errno::NOENT | Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => {}
                Err(_) => {
                    _ = answers.insert(id, Answer { pid: None, report: Err(Presence::NoAnswer) })
                }
            }
        }
        let deadline = Deadline::after(TIME_TO_ANSWER);
        answers.extend(asked.into_iter().filter_map(|(id, to)| Some((id, collect(to, deadline)?))));
    }
    Ok(answers)
}
