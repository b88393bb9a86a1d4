//! Lists the directory's files. Each new name and each new writer looks for a few of them, so a
//! large directory is read once, and then followed through inotify for as long as it is in use.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Result};
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::os::{Fd, Mutex};

/// A user has only 128 inotify instances by default, so a smaller directory gets none.
const LARGE: usize = 128;

struct Followed {
    changes: Fd,
    inode: u64,
    names: BTreeSet<String>,
    was_used: bool,
}

#[derive(Default)]
pub struct DirectoryIndex(Mutex<Option<Followed>>);

fn read(path: &Path) -> Result<BTreeSet<String>> {
    match std::fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(BTreeSet::new()),
        files => Ok(files?.flatten().filter_map(|f| f.file_name().into_string().ok()).collect()),
    }
}

impl Followed {
    fn start(path: &Path) -> Result<Self> {
        let inode = std::fs::metadata(path)?.ino();
        let changes = Fd::open(|| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK))?;
        let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        inotify::add_watch(&changes, path, events)?;
        Ok(Self { changes, inode, names: read(path)?, was_used: true })
    }

    /// False if changes were missed.
    fn update(&mut self, path: &Path) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut changes = inotify::Reader::new(&self.changes, &mut buffer);
        self.was_used = true;
        loop {
            let change = match changes.next() {
                Ok(change) => change,
                Err(Errno::AGAIN) => break,
                Err(_) => return false,
            };
            // Only an overflow and the directory's own end have no name.
            let Some(name) = change.file_name() else { return false };
            let name = name.to_string_lossy();
            match change.events().intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                true => self.names.insert(name.into()),
                false => self.names.remove(&*name),
            };
        }
        std::fs::metadata(path).is_ok_and(|found| found.ino() == self.inode)
    }
}

impl DirectoryIndex {
    /// What follows `start` in the names that have it. `may_follow` promises calls of `rest`.
    pub fn list(&self, path: &Path, start: &str, may_follow: bool) -> Result<Vec<String>> {
        let ends = |names: &BTreeSet<String>| {
            let from = names.range(start.to_owned()..);
            from.map_while(|name| Some(name.strip_prefix(start)?.into())).collect()
        };
        let mut followed = self.0.lock();
        followed.take_if(|followed| !followed.update(path));
        if let Some(followed) = &*followed {
            return Ok(ends(&followed.names));
        }
        let names = read(path)?;
        if may_follow && names.len() >= LARGE {
            *followed = Followed::start(path).ok();
        }
        Ok(ends(&names))
    }

    /// Stops following, unless there was a `list` since the last call.
    pub fn rest(&self) {
        // Closing it takes milliseconds, so that happens outside the lock.
        let _unused = self.0.lock().take_if(|followed| !std::mem::take(&mut followed.was_used));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_directory_is_read_once_and_its_changes_are_seen() {
        let path = std::env::temp_dir().join(format!("cudashare-index-{}", std::process::id()));
        let (index, touch) =
            (DirectoryIndex::default(), |n: &str| std::fs::write(path.join(n), ""));
        let list = || index.list(&path, "a-", true).unwrap();
        std::fs::create_dir(&path).unwrap();
        (0..LARGE).for_each(|number| touch(&format!("b-{number}")).unwrap());
        assert!(list().is_empty());
        // A second reading would lose this.
        index.0.lock().as_mut().unwrap().names.insert("a-kept".into());
        touch("a-gone").and(touch("draft")).unwrap();
        std::fs::rename(path.join("draft"), path.join("a-new")).unwrap();
        std::fs::remove_file(path.join("a-gone")).unwrap();
        assert_eq!(list(), ["kept", "new"]);
        (0..2).for_each(|_| index.rest());
        assert_eq!(list(), ["new"]);
        std::fs::remove_dir_all(&path).unwrap();
        assert!(list().is_empty());
    }
}
