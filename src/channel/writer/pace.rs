//! A writer's frames per second, over the last second or two.

const SECOND: u64 = 1_000_000_000;

/// A frame's time and number.
type Sample = (u64, u64);

#[derive(Default)]
pub struct Pace {
    older: Sample,
    newer: Sample,
    last: Sample,
}

impl Pace {
    pub fn note(&mut self, time: u64, seq: u64) {
        self.last = (time, seq);
        if seq == 0 {
            (self.older, self.newer) = (self.last, self.last);
        } else if time - self.newer.0 >= SECOND {
            (self.older, self.newer) = (self.newer, self.last);
        }
    }

    /// It is 0 once several frames are overdue.
    pub fn per_second(&self, now: u64) -> f64 {
        let (span, frames) = (self.last.0 - self.older.0, self.last.1 - self.older.1);
        match span.checked_div(frames) {
            Some(interval) if span > 0 && now - self.last.0 < SECOND.max(3 * interval) => {
                frames as f64 * SECOND as f64 / span as f64
            }
            _ => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_change_of_rate_and_a_stall() {
        let (mut pace, mut time) = (Pace::default(), 5 * SECOND);
        assert_eq!(pace.per_second(time), 0.0);
        for (seqs, rate) in [(0..300, 100), (300..330, 10)] {
            for seq in seqs {
                time += SECOND / rate;
                pace.note(time, seq);
            }
            assert_eq!(pace.per_second(time), rate as f64);
        }
        assert_eq!(pace.per_second(time + 2 * SECOND), 0.0);
    }
}
