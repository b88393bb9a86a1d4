//! Two doctors meet under a name. Each reads the other's pattern on every route, and answers it.
//!
//! Each publishes a list of strings: a token to open when done, and a token for each route.

use std::time::Duration;

use super::pattern::{TestPattern, question};
use super::report::{Check, Diagnosis};
use crate::cuda::Place;
use crate::peer::Directory;
use crate::wire::Name;
use crate::{Kind, OpenOptions, Result, ShareOptions, Shareable, Tensor, Value, wait_opened};

const ROUTES: [&str; 3] = ["host", "vmm", "ipc"];

pub fn meeting_point(name: &str, side: u8) -> Result<Name> {
    Name::parse(format!("cudashare-doctor/{name}/{side}").as_bytes())
}

/// A token for one open.
fn token(value: &impl Shareable) -> Result<String> {
    ShareOptions::new().ttl(None).copy(false).share(value)
}

/// Publishes our list on whichever side is free, and returns the other side's.
fn meet(name: &str, ours: Value, timeout: Duration) -> Result<[String; 4]> {
    let publish = |side| crate::publish(meeting_point(name, side)?.as_str(), &ours);
    let other_side = match publish(0) {
        Err(error) if error.kind == Kind::NameTaken => publish(1).map(|_| 0),
        other => other.map(|_| 1),
    };
    let open = |at: Name| OpenOptions::new().timeout(timeout).open(at.as_str());
    let theirs = match open(meeting_point(name, other_side?)?) {
        Err(error) if error.kind == Kind::NotFound => bail!(
            NotFound,
            "no other doctor named {name:?} came to {} in {} s. Start it in time, with that \
             directory in common: --ipc=host for both containers, or -v cudashare:/cudashare \
             -e CUDASHARE_DIR=/cudashare.",
            Directory::get()?,
            timeout.as_secs()
        ),
        Ok(Value::List(strings)) => strings,
        other => other.map(|_| Vec::new())?,
    };
    Ok(std::array::from_fn(|at| theirs.get(at).and_then(Value::as_str).unwrap_or("").into()))
}

fn answer(token: &str, timeout: Duration) -> Result<()> {
    let memory = OpenOptions::new().timeout(timeout).open(token)?.into_tensor()?;
    let read = TestPattern::Question.expect(&memory, "its owner");
    read.and(memory.copy_from_slice(&TestPattern::Answer.bytes()))
}

pub fn run(
    name: &str,
    gpu: Option<Place>,
    timeout: Duration,
    report: &mut Diagnosis,
) -> Result<()> {
    let ours = ROUTES.map(|route| {
        let place = if route == "host" { Some(Place::Host) } else { gpu };
        place.map(|place| question(place, route == "ipc").and_then(|x| Ok((token(&x)?, x))))
    });
    let done = token(&Value::None)?;
    let token =
        |shared: &Option<Result<(String, _)>>| Some(shared.as_ref()?.as_ref().ok()?.0.clone());
    let tokens =
        [done.clone()].into_iter().chain(ours.iter().map(|x| token(x).unwrap_or_default()));
    let [their_done, theirs @ ..] =
        meet(name, Value::List(tokens.map(Value::Str).collect()), timeout)?;
    let both = |at: usize| ours[at].is_some() && !theirs[at].is_empty();
    let answered = [0, 1, 2].map(|at| both(at).then(|| answer(&theirs[at], timeout)));

    OpenOptions::new().timeout(timeout).open(their_done)?;
    if !wait_opened(Some(&done), timeout)? {
        bail!(
            Timeout,
            "the other doctor did not finish in {} s. See what it printed.",
            timeout.as_secs()
        );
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
            (Some(Ok((token, buffer))), Some(Ok(()))) => match was_answered(buffer, token) {
                Ok(()) => Check::ok(route, "a known pattern went both ways"),
                Err(error) => Check::failed(route, error),
            },
        });
    }
    Ok(())
}

fn was_answered(buffer: &Tensor, token: &str) -> Result<()> {
    if !wait_opened(Some(token), Duration::from_millis(500))? {
        bail!(NotShareable, "the other process could not open our memory. Its report says why.");
    }
    TestPattern::Answer.expect(buffer, "the other process")
}
