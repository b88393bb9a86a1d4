//! Two doctors meet under a name. Each reads the other's pattern on every route, and answers it.
//!
//! Each publishes a list of strings: a token to open when done, and a token for each route.

use super::pattern::{BYTES, TestMemory, TestPattern, token};
use super::report::{Check, Diagnosis};
use crate::cuda::{Gpu, Place};
use crate::peer::directory::Directory;
use crate::share::{self, ShareOptions};
use crate::tensor::LocalValue;
use crate::wire::{Name, Node, TokenOrName};
use crate::{Kind, Result};

const ROUTES: [&str; 3] = ["host", "vmm", "ipc"];

pub fn meeting_point(name: &str, side: u8) -> Result<Name> {
    Name::parse(format!("cudashare-doctor/{name}/{side}").as_bytes())
}

fn strings(strings: &[&str]) -> LocalValue {
    let mut value = LocalValue::default();
    value.tree.nodes.push(Node::List(strings.len() as u32));
    value.tree.nodes.extend(strings.iter().map(|&text| Node::Str(text.into())));
    value
}

/// Publishes our list on whichever side is free, and returns the other side's.
fn meet(name: &str, ours: &[&str], timeout: f64) -> Result<[String; 4]> {
    let publish = |side| {
        share::publish(&meeting_point(name, side)?, strings(ours), ShareOptions::DEFAULT, BYTES.0)
    };
    let other_side = match publish(0) {
        Err(error) if error.kind == Kind::NameTaken => publish(1).map(|_| 0),
        other => other.map(|_| 1),
    };
    let theirs = match share::open(
        &TokenOrName::Name(meeting_point(name, other_side?)?),
        Some(timeout),
        &BYTES,
    ) {
        Err(error) if error.kind == Kind::NotFound => bail!(
            NotFound,
            "no other doctor named {name:?} came to {} in {timeout} s. Start it in time, with that \
             directory in common: --ipc=host for both containers, or -v cudashare:/cudashare \
             -e CUDASHARE_DIR=/cudashare.",
            Directory::get()?
        ),
        other => other?.tree.nodes,
    };
    Ok(std::array::from_fn(|at| match theirs.get(at + 1) {
        Some(Node::Str(text)) => text.to_string(),
        _ => String::new(),
    }))
}

fn answer(token: &str, timeout: f64) -> Result<()> {
    let buffer = TestMemory::open(token, timeout)?;
    let read = buffer.expect(TestPattern::Question, "its owner");
    read.and(buffer.write(TestPattern::Answer))
}

pub fn run(
    name: &str,
    gpu: Option<&'static Gpu>,
    timeout: f64,
    report: &mut Diagnosis,
) -> Result<()> {
    let ours = ROUTES.map(|route| {
        let place = if route == "host" { Some(Place::Host) } else { gpu.map(Place::Gpu) };
        place.map(|place| TestMemory::share(place, route == "ipc"))
    });
    let done = token(strings(&[]))?;
    let tokens = ours.iter().map(|shared| match shared {
        Some(Ok((_, token))) => token.as_str(),
        _ => "",
    });
    let [their_done, theirs @ ..] =
        meet(name, &[done.as_str()].into_iter().chain(tokens).collect::<Vec<_>>(), timeout)?;
    let both = |at: usize| ours[at].is_some() && !theirs[at].is_empty();
    let answered = [0, 1, 2].map(|at| both(at).then(|| answer(&theirs[at], timeout)));

    share::open(
        &TokenOrName::Token(TokenOrName::token(their_done.as_bytes())?),
        Some(timeout),
        &BYTES,
    )?;
    if !share::wait_opened(Some(TokenOrName::token(done.as_bytes())?), Some(timeout))? {
        bail!(Timeout, "the other doctor did not finish in {timeout} s. See what it printed.");
    }
    for (at, (route, answered)) in ROUTES.into_iter().zip(answered).enumerate() {
        report.add(match (&ours[at], answered) {
            (None, _) if theirs[at].is_empty() => {
                Check::warning(route, "not tested: it needs a GPU.")
            }
            (Some(Err(error)), _) => Check::failed(route, error),
            (None, _) | (_, None) => Check::failed(
                route,
                "only one of the two processes can use a GPU. Give both the same one, with --gpus.",
            ),
            // Equal pids rule out this route alone, and the message names the others.
            (_, Some(Err(error))) if error.kind == Kind::NotShareable => {
                Check::warning(route, error)
            }
            (_, Some(Err(error))) => Check::failed(route, error),
            (Some(Ok((buffer, token))), Some(Ok(()))) => match was_answered(buffer, token) {
                Ok(()) => Check::ok(route, "a known pattern went both ways"),
                Err(error) => Check::failed(route, error),
            },
        });
    }
    Ok(())
}

fn was_answered(buffer: &TestMemory, token: &str) -> Result<()> {
    if !share::wait_opened(Some(TokenOrName::token(token.as_bytes())?), Some(0.5))? {
        bail!(NotShareable, "the other process could not open our memory. Its report says why.");
    }
    buffer.expect(TestPattern::Answer, "the other process")
}
