use std::sync::Arc;

use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::{Relaxed, Release};
use loom::thread;

use crate::word::{Progress, fail, land, progress, rent};

/// A stream's wait, as the GPU decides it.
fn wait_passes(word: &AtomicU64, value: u64) -> bool {
    word.load(Relaxed).wrapping_sub(value) as i64 >= 0
}

/// A dying owner's last write may land before or after the reader's rescue, or never.
fn death(rescue: fn(&AtomicU64)) {
    for lands in [false, true] {
        loom::model(move || {
            let shared = Arc::new((AtomicU64::new(0), AtomicU64::new(0)));
            let (word, data) = &*shared;
            let value = rent(word, 4);
            let theirs = Arc::clone(&shared);
            let gpu = thread::spawn(move || {
                if lands {
                    theirs.1.store(1, Relaxed);
                    // loom orders a plain store against an update more loosely than memory does.
                    theirs.0.swap(value, Release);
                }
            });
            rescue(word);
            if progress(word, value) == Progress::Finished {
                assert_eq!(data.load(Relaxed), 1, "unfinished work was called finished");
            }
            gpu.join().unwrap();
            assert!(wait_passes(word, value), "a stream waits for ever");
            assert_eq!(
                progress(word, value),
                if lands { Progress::Finished } else { Progress::Failed }
            );
            assert_eq!(progress(word, 4), Progress::Finished);
        });
    }
}

#[test]
fn one_rescue_releases_a_wait_for_good_and_tells_what_finished() {
    death(fail);
}

#[test]
#[should_panic = "waits for ever"]
fn control_with_no_rescue_the_wait_hangs() {
    death(|_| ());
}

#[test]
#[should_panic = "called finished"]
fn control_storing_the_value_hides_the_death() {
    death(|word| word.store(5, Relaxed));
}

#[test]
fn a_word_rented_again_still_shows_the_earlier_work_as_finished() {
    loom::model(|| {
        let shared = Arc::new((AtomicU64::new(0), AtomicU64::new(0)));
        let theirs = Arc::clone(&shared);
        let owner = thread::spawn(move || {
            let (word, data) = &*theirs;
            data.store(1, Relaxed);
            land(word, rent(word, 0));
            rent(word, 1)
        });
        let (word, data) = &*shared;
        if progress(word, 1) == Progress::Finished {
            assert_eq!(data.load(Relaxed), 1);
            assert_eq!(progress(word, 1), Progress::Finished);
        }
        assert_eq!(progress(word, owner.join().unwrap()), Progress::Pending);
    });
}
