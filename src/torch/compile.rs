//! Builds a shim from the source that is embedded here, and keeps it in the user's cache.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::Libtorch;
use crate::os::{Deadline, Fd};
use crate::{Doing, Result};

const SOURCES: [(&str, &str); 2] = [
    ("shim.cpp", include_str!("../../cpp/shim/shim.cpp")),
    ("tables.h", include_str!("../../cpp/shim/tables.h")),
];

fn compiler(scratch: &Path) -> Result<std::process::Command> {
    let mut build = cc::Build::new();
    build.cpp(true).target(env!("TARGET")).host(env!("TARGET")).opt_level(2).debug(false).pic(true);
    build.cargo_metadata(false).cargo_warnings(false).warnings(false).out_dir(scratch);
    let command = || build.try_get_compiler().ok().map(|tool| tool.to_command());
    let runs = command().and_then(|mut command| command.arg("--version").output().ok());
    runs.filter(|output| output.status.success()).and_then(|_| command()).ok_or_else(|| {
        error!(Unsupported, "there is no C++ compiler to build one with. Install g++, or set CXX.")
    })
}

/// Builds the shim for a libtorch in `directory`, where it appears whole or not at all.
pub fn compile(torch: &Libtorch, directory: &Path, starting: impl FnOnce()) -> Result<PathBuf> {
    let shim = directory.join(torch.shim_name());
    let scratch = shim.with_extension("build");
    let build = || {
        fs::create_dir_all(&scratch).doing(format_args!("make {scratch:?}"))?;
        let mut command = compiler(&scratch)?;
        starting();
        for (name, text) in SOURCES {
            fs::write(scratch.join(name), text).doing(format_args!("write into {scratch:?}"))?;
        }
        command
            .current_dir(&scratch)
            .arg(if torch.release > (2, 11) { "-std=c++20" } else { "-std=c++17" })
            .arg(format!("-D_GLIBCXX_USE_CXX11_ABI={}", u8::from(torch.cxx11_abi)))
            .args(["-DNDEBUG", "-shared", "-s", "-fvisibility=hidden", "-isystem"])
            .arg(torch.root.join("include"))
            .args(["shim.cpp", "-o", "shim.so", "-L"])
            .arg(torch.root.join("lib"))
            // Python loads libtorch with RTLD_LOCAL, so the shim must name these as needed.
            .args(["-lc10", "-ltorch_cpu"]);
        let output = command.output().doing("run the C++ compiler")?;
        if !output.status.success() {
            let said: String = String::from_utf8_lossy(&output.stderr).chars().take(3000).collect();
            bail!(Unsupported, "building one failed. The compiler said:\n{said}");
        }
        fs::rename(scratch.join("shim.so"), &shim).doing(format_args!("write {shim:?}"))
    };
    let built = build();
    let _ = fs::remove_dir_all(&scratch);
    built.map(|()| shim)
}

fn cache_directory(torch: &Libtorch) -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|p| p.is_absolute());
    let Some(cache) = chosen.or_else(|| Some(std::env::home_dir()?.join(".cache"))) else {
        bail!(Unsupported, "this user has no home directory to build one in. Set XDG_CACHE_HOME.");
    };
    let mut key = crc32fast::Hasher::new();
    SOURCES.iter().for_each(|(_, text)| key.update(text.as_bytes()));
    key.update(torch.version.as_bytes());
    Ok(cache.join(format!("cudashare/{}-{:08x}", env!("TARGET"), key.finalize())))
}

/// The shim in the user's cache. One process builds it while the others wait.
pub fn cached(torch: &Libtorch) -> Result<PathBuf> {
    let directory = cache_directory(torch)?;
    let shim = directory.join(torch.shim_name());
    if shim.exists() {
        return Ok(shim);
    }
    let open = || fs::File::create(directory.join("lock")).map(Into::into);
    let lock = fs::create_dir_all(&directory).and_then(|()| Fd::open(open)).map_err(|cause| {
        error!(Unsupported, "one cannot be built in {directory:?}: {cause}. Set XDG_CACHE_HOME.")
    })?;
    Deadline::FOREVER.until(|| match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN) => Ok(None),
        other => other.map(Some).doing(format_args!("lock {directory:?}")),
    })?;
    if shim.exists() {
        return Ok(shim);
    }
    compile(torch, &directory, || {
        let notice =
            format!("building the shim for torch {}, once, in {directory:?}", torch.version);
        let _ = writeln!(std::io::stderr(), "cudashare: {notice}");
    })
}
