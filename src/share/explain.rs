//! What the log says of the routes that a value takes.

use crate::wire::{Manifest, Route};

/// The route's name, and which memory takes it.
pub fn describe(route: &Route) -> &'static str {
    match route {
        Route::Ipc { .. } => {
            "route ipc, since it is ordinary CUDA memory, which cannot be opened between equal pids"
        }
        Route::Vmm => "route vmm, since it is cudashare's GPU memory or an expandable segment",
        Route::Host => "route host, since it is CPU memory",
    }
}

/// `copied` counts the storages that were copied, and `copy` is what the caller asked for.
pub fn explain(manifest: &Manifest, copied: usize, copy: Option<bool>) -> String {
    let mut routes = std::collections::BTreeMap::<_, u64>::new();
    for storage in &manifest.storages {
        let Some(segment) = storage.segment else { continue };
        *routes.entry(describe(&manifest.segments[segment as usize].route)).or_default() +=
            storage.size;
    }
    let how = match (copied, copy) {
        (0, _) => "in place".into(),
        (_, Some(true)) => "as a copy, which copy=True asks for".into(),
        _ => format!("with a copy of {copied}, since no other process can map ordinary CPU memory"),
    };
    let routes = routes.iter().map(|(route, bytes)| format!("; {bytes} bytes by {route}"));
    format!("shares {} storages {how}{}", manifest.storages.len(), routes.collect::<String>())
}
