//! An entry, as a reader opens it and its owner ends it. The input is a generation and the entry.

use crate::entry::{Entry, MAX_BODY};
use crate::state::{Adoption, Status};
use crate::{PAGE, page_bytes, scribble};

fn entry() -> &'static Entry {
    &PAGE.cells()[0]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (entry, mut seeds) = (entry(), Vec::new());
    let mut keep = |generation: u32| {
        seeds.push([&generation.to_le_bytes()[..], &page_bytes()].concat());
    };
    scribble(&[]);
    for (generation, opens) in (0..18).zip([Some(1), Some(3), None].into_iter().cycle()) {
        entry.write(generation, u64::MAX, b"a body");
        entry.state.open(generation, opens);
        keep(generation);
        entry.state.take(entry.state.of(generation));
        entry.state.close(generation, Status::Revoked);
        entry.state.free(generation, || false);
        keep(0);
    }
    seeds
}

pub fn check(bytes: &[u8]) {
    let Some((&generation, page)) = bytes.split_first_chunk() else { return };
    let (entry, generation) = (entry(), u32::from_le_bytes(generation));
    scribble(page);
    let (state, before) = (&entry.state, page_bytes());
    let (seen, adoption) = (state.of(generation), state.adopt(generation));
    assert_eq!(seen.generation(), generation);
    assert!(seen.status() != Status::Open || adoption != Adoption::Gone);
    assert!(!entry.has_forgotten(generation) || adoption == Adoption::Gone);
    if let Ok((body, deadline)) = entry.read(generation, &mut [0; MAX_BODY]) {
        let mut checksum = crc32fast::Hasher::new_with_initial(generation);
        checksum.update(&[&deadline.to_le_bytes(), body].concat());
        assert_eq!(checksum.finalize().to_le_bytes(), before[28..32]);
        assert!(before[32..].starts_with(body));
    }
    assert_eq!(page_bytes(), before, "looking spends nothing");
    if seen.status() == Status::Open {
        assert!(state.take(seen));
        assert!(matches!(state.of(generation).status(), Status::Open | Status::Used));
        assert_eq!(state.adopt(generation), adoption);
    }

    // An owner counts generations for itself, and retires an entry before the last.
    let Some(next) = generation.checked_add(1) else { return };
    state.close(generation, Status::Expired);
    assert!(!state.free(generation, || true), "a held entry stays");
    assert!(state.free(generation, || false), "no scribble keeps an entry for good");
    assert_ne!(state.of(generation).status(), Status::Open);

    let body = &page[..page.len().min(MAX_BODY)];
    entry.write(next, 7, body);
    state.open(next, Some(1));
    assert_eq!(entry.read(next, &mut [0; MAX_BODY]).unwrap(), (body, 7));
    assert!(state.take(state.of(next)) && state.of(next).status() == Status::Used);
}
