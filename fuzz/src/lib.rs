//! What the fuzz targets have in common.

use std::path::Path;

use cudashare::{Error, Kind};

/// Puts inputs made by our own encoders into the target's corpus, before libFuzzer reads it.
pub fn sow(target: &str, seeds: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    std::fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// A refusal is of a documented kind, and its message is safe in a terminal.
pub fn check_refusal(error: &Error, kinds: &[Kind]) {
    assert!(kinds.contains(&error.kind), "{error:?}");
    assert!(!error.message.contains(char::is_control), "{error:?}");
}
