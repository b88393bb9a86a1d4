//! Names. Each is a link in the directory that carries a version and an unlimited token.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Listing, ShareOptions, highest, share};
use crate::os::{Deadline, Global};
use crate::owner::Owner;
use crate::peer::{Directory, VALUE};
use crate::tensor::{LocalValue, PickStream};
use crate::wire::{Name, Token};
use crate::{Error, Kind, Result};

#[derive(Default)]
struct Published {
    /// It outlasts `unpublish`, so that a name's versions keep rising.
    version: u64,
    token: Option<Token>,
}

/// By link. The lock also keeps changes to the directory from overlapping.
static NAMES: Global<BTreeMap<String, Published>> = Global::new();

/// Any number of opens are allowed, until it is replaced or withdrawn.
pub fn publish(
    name: &Name,
    value: LocalValue,
    options: ShareOptions,
    streams: PickStream,
) -> Result<u64> {
    let link = name.file(VALUE);
    let is_ours = NAMES.lock().get(&link).is_some_and(|ours| ours.token.is_some());
    // Read first: the first share of a process clears what the dead left behind.
    let inherited = if is_ours { 0 } else { highest(Directory::get()?, name)? };
    let options = ShareOptions { readers: None, ttl: None, ..options };
    let token = share(Some(Arc::new(name.clone())), value, options, streams)?;
    let owner = Owner::get()?;
    let installed = install(name, &link, token, inherited);
    let (version, replaced) = installed.inspect_err(|_| owner.revoke(token.entry))?;
    replaced.inspect(|old| owner.revoke(old.entry));
    Ok(version)
}

fn taken(name: &Name, directory: &Directory) -> Error {
    error!(
        NameTaken,
        "{name} is published by another live process in {directory}. Unpublish it there, end that \
         process, or choose another name."
    )
}

/// For a caller who has published nothing, and would rather know before long work.
pub fn check_free(name: &Name) -> Result<()> {
    let directory = Directory::get()?;
    match Listing::read(directory, &name.file(VALUE))? {
        Some(listing) if !directory.is_gone(listing.publisher) => Err(taken(name, directory)),
        _ => Ok(()),
    }
}

/// Points the name at the token. Returns its version, and the token that it replaced.
fn install(name: &Name, link: &str, token: Token, inherited: u64) -> Result<(u64, Option<Token>)> {
    let (directory, mut names) = (Directory::get()?, NAMES.lock());
    let ours = names.entry(link.into()).or_default();
    let version = ours.version.max(inherited) + 1;
    let text = format!("{version} {} {}", token.text(), name.as_str());
    if !directory.set_link(link, &text)? {
        return Err(taken(name, directory));
    }
    ours.version = version;
    Ok((version, ours.token.replace(token)))
}

pub fn unpublish(name: &Name) -> Result<()> {
    let (link, mut names) = (name.file(VALUE), NAMES.lock());
    let Some(token) = names.get_mut(&link).and_then(|ours| ours.token.take()) else {
        bail!(
            NotFound,
            "this process has not published {name}. Only its publisher can unpublish it."
        );
    };
    Directory::get()?.remove_link(&link);
    drop(names);
    Owner::get()?.revoke(token.entry);
    Ok(())
}

/// Calls `open` with the name's token and version, waiting for one whose publisher is alive.
pub fn resolve<T>(
    name: &Name,
    deadline: Deadline,
    open: impl Fn(Token, u64) -> Result<T>,
) -> Result<T> {
    let (directory, link) = (Directory::get()?, name.file(VALUE));
    let mut ended = None;
    let attempt = || {
        // A token that was replaced under us is followed at once, even with no time left.
        while let Some(Listing { token, version, .. }) = Listing::read(directory, &link)?
            .filter(|listing| Some(&listing.token) != ended.as_ref())
        {
            match open(Token::parse(&token)?, version) {
                Err(error) if error.kind == Kind::NotFound => ended = Some(token),
                other => return other.map(Some),
            }
        }
        Ok(None)
    };
    deadline.until(attempt)?.ok_or_else(|| {
        error!(
            NotFound,
            "no live process has published the name {name} in {directory}. Check the name, give a \
             longer timeout, and give both processes the same CUDASHARE_DIR (for containers: \
             --ipc=host, or -v cudashare:/cudashare -e CUDASHARE_DIR=/cudashare). If this was \
             meant as a token, those start with \"cudashare:\"."
        )
    })
}
