//! Picks the shim for the loaded libtorch: a shipped one, else a cached one, else a new one.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::allocator::cache_emptier;
use super::tables::{self, Core, ShimStart};
use super::{Libtorch, compile, file_at};
use crate::os::{Global, debug, singleton};
use crate::tensor::TORCH_CACHE;
use crate::wire::Dtype;
use crate::{Kind, Result};

/// A forked child keeps its parent's shim, as it keeps its operators.
static SHIM: OnceLock<Shim> = OnceLock::new();

/// A program that links tch has its shim built in, so it needs no compiler where it runs.
#[cfg(feature = "tch")]
const LINKED: Option<ShimStart> = {
    unsafe extern "C" {
        fn cudashare_shim_start(core: &'static Core) -> Option<&'static tables::ShimCalls>;
    }
    Some(cudashare_shim_start)
};
#[cfg(not(feature = "tch"))]
const LINKED: Option<ShimStart> = None;

pub struct Shim {
    pub torch: Libtorch,
    pub path: PathBuf,
    pub calls: &'static tables::ShimCalls,
    /// By this libtorch's number for each: its own name, and our dtype if we have one.
    pub scalar_types: Vec<(String, Option<Dtype>)>,
}

impl Shim {
    /// Loads the shim, which registers the operators, unless that has been done. An operator can
    /// be called between its registration and the end of loading, and then waits here.
    #[inline]
    pub fn load(core: &'static Core) -> Result<&'static Self> {
        SHIM.get().map_or_else(|| Self::load_anew(core), Ok)
    }

    #[cold]
    fn load_anew(core: &'static Core) -> Result<&'static Self> {
        static LOADING: Global<()> = Global::new();
        let _loading = LOADING.lock();
        if let Some(shim) = SHIM.get() {
            return Ok(shim);
        }
        singleton::claim()?;
        let torch = Libtorch::loaded()?;
        let shim = match LINKED {
            Some(start) => Self::start(&torch, Path::new("this program"), start, core),
            None => Self::find(&torch, core),
        }?;
        TORCH_CACHE.get_or_init(|| Self::empty_cache);
        Ok(SHIM.get_or_init(|| shim))
    }

    /// If torch refuses, as during a capture, the allocation that needed the room says so.
    fn empty_cache() {
        if let Some((shim, (allocator, method))) = SHIM.get().zip(cache_emptier()) {
            // SAFETY: both live for ever, and the method's mangled name fixes its signature.
            unsafe { (shim.calls.empty_cache)(allocator, method) };
        }
    }

    fn find(torch: &Libtorch, core: &'static Core) -> Result<Self> {
        let ours = file_at(Self::load_anew as *const () as usize).filter(|_| torch.is_release());
        let shipped = ours.map(|ours| ours.with_file_name("shims").join(torch.shim_name()));
        let shipped = shipped.filter(|path| path.exists());
        let shim = match shipped.map(|path| Self::open(torch, &path, core)) {
            Some(Ok(shim)) => {
                debug!("takes {:?}, which is shipped for torch {}", shim.path, torch.version);
                Ok(shim)
            }
            other => {
                let why = match other {
                    Some(Err(error)) => error.message,
                    _ if torch.is_release() => "None is shipped for it.".into(),
                    _ => "It is a nightly or vendor build, so no shipped one is tried.".into(),
                };
                debug!("needs a shim of its own for torch {}. {why}", torch.version);
                let path = compile::cached(torch);
                let shim = path.and_then(|path| Self::open(torch, &path, core));
                shim.inspect(|shim| {
                    debug!("takes {:?}, which was built on this machine", shim.path)
                })
                .inspect_err(|why| debug!("has no shim, and goes through DLPack: {why}"))
            }
        };
        shim.map_err(|cause| match cause.kind {
            Kind::Interrupted => cause,
            _ => error!(
                Unsupported,
                "the cudashare operators need a shim for torch {}. None that fits is shipped, \
                 and {cause}",
                torch.version
            ),
        })
    }

    fn open(torch: &Libtorch, path: &Path, core: &'static Core) -> Result<Self> {
        let unusable = |why| {
            error!(Unsupported, "{path:?} does not load ({why:?}). Delete it to have it rebuilt.")
        };
        // SAFETY: the file is a shim, which has this entry point and is never unloaded.
        let start = unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL).map_err(unusable)?;
            let start = *library.get("cudashare_shim_start").map_err(unusable)?;
            library.into_raw();
            start
        };
        Self::start(torch, path, start, core)
    }

    fn start(torch: &Libtorch, path: &Path, start: ShimStart, core: &'static Core) -> Result<Self> {
        // SAFETY: the table lives for ever, and the shim checks its version first.
        let Some(calls) = (unsafe { start(core) }) else {
            bail!(
                Unsupported,
                "the shim in {path:?} could not register the operators. It is of another release \
                 of cudashare, or another library has defined them."
            );
        };
        let scalar_type = |number| {
            // SAFETY: it gives null or a static string.
            let name =
                unsafe { (calls.scalar_type_name)(number).as_ref().map(|n| CStr::from_ptr(n)) }?;
            let name = name.to_string_lossy();
            Some((name.to_string(), Dtype::from_libtorch(&name)))
        };
        let scalar_types = (0..).map_while(scalar_type).collect();
        Ok(Self { torch: torch.clone(), path: path.into(), calls, scalar_types })
    }

    /// Warns as torch does. A program's own handler may make that an error.
    pub fn warn(&self, message: &str) -> Result<()> {
        // SAFETY: the text outlives the call.
        let status = unsafe { (self.calls.warn)(tables::Text::of(message)) };
        self.outcome(status).map_err(|why| error!(NotShareable, "{why}"))
    }

    /// Turns a call's status into the shim's message.
    pub fn outcome(&self, status: c_int) -> Result<(), String> {
        match status {
            0 => Ok(()),
            // SAFETY: the string lasts until this thread's next call into the shim.
            _ => Err(unsafe { CStr::from_ptr((self.calls.last_error)()) }.to_string_lossy().into()),
        }
    }
}
