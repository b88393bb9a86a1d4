//! Which libtorch this is. Nothing here needs Python, or initialises CUDA.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_void};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::{Doing, Result};

const LIBRARY: &str = "libtorch_cpu.so";
/// A function that returns a `std::string`, under the old string ABI and under C++11's.
const SHOW_CONFIG: [&str; 2] = ["_ZN2at11show_configEv", "_ZN2at11show_configB5cxx11Ev"];

/// A symbol of a library that this process has loaded already, even with `RTLD_LOCAL`.
pub fn loaded_symbol(library: &str, symbol: &str) -> Option<*mut c_void> {
    // SAFETY: with `RTLD_NOLOAD` no code runs, and the symbol is only taken as an address.
    unsafe {
        let library = Library::open(Some(library), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let address = *library.get::<*mut c_void>(symbol).ok()?;
        // The reference that we keep stops the library from being unloaded.
        library.into_raw();
        Some(address)
    }
}

/// The file that holds the code at an address.
pub fn file_at(address: usize) -> Option<PathBuf> {
    // SAFETY: `dladdr` fills the struct, whose name then lives as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as _, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Libtorch {
    /// The directory that holds `lib` and `include`.
    pub root: PathBuf,
    /// In full, such as `2.5.1+cu124`.
    pub version: String,
    pub release: (u32, u32),
    pub cxx11_abi: bool,
}

impl Libtorch {
    pub fn loaded() -> Result<Self> {
        let found = SHOW_CONFIG.iter().enumerate().find_map(|(abi, symbol)| {
            Some((file_at(loaded_symbol(LIBRARY, symbol)? as _)?, abi == 1))
        });
        let Some((file, cxx11_abi)) = found else {
            bail!(
                Unsupported,
                "this process has not loaded {LIBRARY}, so there is no torch to add operators to. \
                 Link the program with libtorch, or import torch first."
            );
        };
        Self::describe(file.parent().and_then(Path::parent).unwrap_or(&file), cxx11_abi)
    }

    /// An installation that is not loaded.
    pub fn at(root: &Path) -> Result<Self> {
        let file = root.join("lib").join(LIBRARY);
        let bytes = fs::read(&file).doing(format_args!("read {file:?}"))?;
        let name = SHOW_CONFIG[1].as_bytes();
        // SAFETY: it reads two slices. Unlike a loop here, it is quick in a debug build too.
        let found = unsafe {
            libc::memmem(bytes.as_ptr().cast(), bytes.len(), name.as_ptr().cast(), name.len())
        };
        Self::describe(root, !found.is_null())
    }

    fn describe(root: &Path, cxx11_abi: bool) -> Result<Self> {
        let quoted = |file: &str, start: &str| {
            let text = fs::read_to_string(root.join(file)).ok()?;
            Some(text.split_once(start)?.1.split(['\'', '"']).nth(1)?.to_owned())
        };
        let version = quoted("version.py", "\n__version__")
            .or_else(|| quoted("version.py", "__version__ ="))
            .or_else(|| Some(fs::read_to_string(root.join("build-version")).ok()?.trim().into()))
            .or_else(|| quoted("include/torch/headeronly/version.h", "define TORCH_VERSION "))
            .or_else(|| {
                quoted("include/torch/csrc/api/include/torch/version.h", "define TORCH_VERSION ")
            });
        let release = version.as_ref().and_then(|version| {
            let mut numbers = version.split('.').map(str::parse);
            numbers.next()?.ok().zip(numbers.next()?.ok())
        });
        let Some((version, release)) = version.zip(release) else {
            bail!(
                Unsupported,
                "the version of the libtorch in {root:?} is unknown: it has no version.py, \
                 build-version or version.h. Put the version into a file named build-version there."
            );
        };
        Ok(Self { root: root.into(), version, release, cxx11_abi })
    }

    /// A nightly or a vendor's build, such as `2.5.0a0+872d972`, may differ from its release in
    /// ways that the loader does not notice.
    pub fn is_release(&self) -> bool {
        let public = self.version.split('+').next().unwrap_or_default();
        public.chars().all(|c| c.is_ascii_digit() || c == '.')
    }

    pub fn shim_name(&self) -> String {
        let ((major, minor), abi) = (self.release, u8::from(self.cxx11_abi));
        format!("shim-torch{major}.{minor}-abi{abi}.so")
    }
}
