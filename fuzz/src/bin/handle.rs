//! Torch's `storage_handle`, in each of its generations.
#![no_main]

use cudashare::Kind;
use cudashare::torch::ipc::StorageHandle;
use cudashare_fuzz::{check_refusal, sow};

/// One for each generation.
const RELEASES: [(u32, u32); 4] = [(2, 1), (2, 5), (2, 11), (2, 16)];

libfuzzer_sys::fuzz_target!(init: sow("handle", seeds()), |bytes: &[u8]| {
    match StorageHandle::parse(bytes) {
        Ok(handle) => check(&handle),
        Err(error) => check_refusal(&error, &[Kind::BadToken, Kind::Protocol]),
    }
});

fn seeds() -> Vec<Vec<u8>> {
    let header = [77u64, 20 << 20, 2].map(u64::to_le_bytes);
    let chunks = |names: &[u8]| [&[2, b'e'], header.as_flattened(), names].concat();
    let handles = [vec![9; 64], chunks(&[3; 2 * 4]), chunks(&[3; 2 * 64])];
    let handles = handles.map(|bytes| StorageHandle::parse(&bytes).unwrap());
    handles.iter().flat_map(|handle| RELEASES.map(|to| handle.encode(to))).flatten().collect()
}

fn check(handle: &StorageHandle) {
    if let StorageHandle::Expandable(chunks) = handle {
        // Opening takes these for granted.
        assert!(chunks.pid > 0 && chunks.size > 0);
        if let Some(descriptors) = chunks.descriptors() {
            assert!((1..1 << 46).contains(&(chunks.size * descriptors.len() as u64)));
        }
    }
    for release in RELEASES {
        match handle.encode(release) {
            Ok(bytes) => assert_eq!(StorageHandle::parse(&bytes).unwrap(), *handle),
            Err(error) => {
                check_refusal(&error, &[Kind::Unsupported]);
                assert!(release < (2, 11) && matches!(handle, StorageHandle::Expandable(_)));
            }
        }
    }
}
