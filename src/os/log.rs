//! `CUDASHARE_LOG=debug`: why each route and shim was chosen, on standard error.

use std::io::Write;

use super::PerProcess;

pub fn is_on() -> bool {
    static ON: PerProcess<bool> = PerProcess::new();
    *ON.get_or(|| {
        let level = std::env::var("CUDASHARE_LOG").unwrap_or_default().trim().to_lowercase();
        let on = matches!(&*level, "debug" | "trace");
        if !on && !matches!(&*level, "" | "off" | "error" | "warn" | "warning" | "info") {
            write(format_args!("CUDASHARE_LOG={level:?} is ignored. Set it to debug, or to off."));
        }
        on
    })
}

/// One write, so that the lines of several processes do not mix.
#[cold]
pub fn write(line: std::fmt::Arguments) {
    let line = format!("cudashare[{}]: {line}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Its arguments are evaluated only if the log is on.
macro_rules! debug {
    ($($text:tt)+) => {
        if $crate::os::log::is_on() {
            $crate::os::log::write(format_args!($($text)+));
        }
    };
}
pub(crate) use debug;
