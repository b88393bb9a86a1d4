//! What this process shares and holds.

use crate::lease::lease_count;
use crate::memory::{Role, cache};
use crate::owner::Owner;
use crate::wire::Route;

/// Names and counts. Each falls to 0 soon after the last use.
pub fn stats() -> [(&'static str, usize); 9] {
    let (mut ipc, mut vmm, mut host, mut mapped, mut segments, mut pooled) = (0, 0, 0, 0, 0, 0);
    cache::for_each(|segment| {
        let (count, bytes) = match (segment.role, &segment.route) {
            (Role::Foreign | Role::Kept, _) => return,
            (Role::Pooled, _) => (&mut segments, &mut pooled),
            (Role::Imported, Route::Ipc { .. } | Route::Private) => (&mut ipc, &mut mapped),
            (Role::Imported, Route::Vmm) => (&mut vmm, &mut mapped),
            (Role::Imported, Route::Host) => (&mut host, &mut mapped),
        };
        *count += 1;
        *bytes += segment.range.len();
    });
    [
        ("exports", Owner::existing().map_or(0, Owner::live)),
        ("leases", lease_count()),
        ("mappings", ipc + vmm + host),
        ("mapped_bytes", mapped),
        ("ipc_mappings", ipc),
        ("vmm_mappings", vmm),
        ("host_mappings", host),
        ("segments", segments),
        ("segment_bytes", pooled),
    ]
}
