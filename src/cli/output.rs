//! What the commands print.

use std::fmt::{Display, Write as _};
use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::{Doing, Result};

/// Prints a line. Returns false if the pipe is closed, which only means that no one wants the rest.
pub fn say(line: impl Display) -> Result<bool> {
    delivered(writeln!(std::io::stdout(), "{line}"))
}

/// Judges a write to standard output, as `say` does.
pub fn delivered(written: std::io::Result<()>) -> Result<bool> {
    match written.and_then(|()| std::io::stdout().flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(error).doing("write to standard output"),
    }
}

/// Prints an error, and returns the exit status.
pub fn fail(command: &str, error: impl Display) -> i32 {
    let _ = writeln!(std::io::stderr(), "cudashare {command}: {}", plain(&error.to_string()));
    1
}

/// Whether a terminal would act on it, or hide it.
fn is_unprintable(c: char) -> bool {
    c.is_control() || !c.is_ascii() && format!("a{c}").escape_debug().count() > 2
}

/// Text with escapes in place of its unprintable characters.
pub fn plain(text: &str) -> String {
    let shown =
        |c: char| if is_unprintable(c) { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(shown).collect()
}

/// JSON that is safe in a terminal too.
pub fn json(value: &impl Serialize, pretty: bool) -> String {
    let text =
        if pretty { serde_json::to_string_pretty(value) } else { serde_json::to_string(value) };
    let mut safe = String::new();
    for c in text.expect("its keys are strings").chars() {
        if c >= '\x7f' && is_unprintable(c) {
            c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(safe, "\\u{unit:04x}"));
        } else {
            safe.push(c);
        }
    }
    safe
}
