//! One core per process. Two would each keep their own leases and register the operators twice.

use super::{Mmap, PerProcess, pages};
use crate::Result;

/// The name of a mapping that every release of the core makes, and looks for.
const MARK: &str = "cudashare-core";
static CLAIM: PerProcess<Mmap> = PerProcess::new();

/// Makes this copy of the library the process's core, unless another copy is.
pub fn claim() -> Result<()> {
    let claim = CLAIM.get_or_try(|| {
        // Marking before looking means that of two racing copies at most one starts.
        let mark = Mmap::new(&pages::create(MARK, 1)?, 0, 1, false)?.not_inherited()?;
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        if String::from_utf8_lossy(&maps).matches(&format!("memfd:{MARK}")).count() > 1 {
            bail!(
                Unsupported,
                "another copy of the cudashare core is already running in this process, and two \
                 cannot share its state. Load one copy: in Python, `import cudashare` before any \
                 library that links libcudashare."
            );
        }
        Ok(mark)
    });
    claim.map(drop)
}
