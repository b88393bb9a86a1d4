//! What the log says of the routes that a value takes.

use super::causes::why;
use crate::wire::{Cause, Manifest, Route};

/// The route's name, and which memory takes it.
pub fn describe(route: &Route) -> &'static str {
    match route {
        Route::Ipc { .. } => {
            "route ipc, since it is ordinary CUDA memory, which cannot be opened between equal pids"
        }
        Route::Vmm => "route vmm, since it is cudashare's GPU memory or an expandable segment",
        Route::Private => "no route, since the driver lacks VMM, so that each reader gets a copy",
        Route::Host => "route host, since it is CPU memory",
    }
}

/// `copied` counts the storages that were copied, and `cause` is that of the first.
pub fn explain(manifest: &Manifest, copied: usize, cause: Option<Cause>) -> String {
    let mut routes = std::collections::BTreeMap::<_, u64>::new();
    for storage in &manifest.storages {
        let Some(segment) = storage.segment else { continue };
        *routes.entry(describe(&manifest.segments[segment as usize].route)).or_default() +=
            storage.size;
    }
    let how = match cause {
        None => "in place".into(),
        Some(Cause::Asked) => "as a copy, which copy=True asks for".into(),
        Some(cause) => format!("with a copy of {copied}, since {}", why(cause)),
    };
    let routes = routes.iter().map(|(route, bytes)| format!("; {bytes} bytes by {route}"));
    format!("shares {} storages {how}{}", manifest.storages.len(), routes.collect::<String>())
}
