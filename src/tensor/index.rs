//! Finds the ranges that cover a given one, without looking at those that lie elsewhere.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges whose lengths are within a factor of two, by their start and a number of their own.
struct SizeClass<T> {
    ends: BTreeMap<(usize, usize), (usize, T)>,
    /// None is longer, so one that covers an address starts no more than this before it.
    longest: usize,
}

pub struct RangeIndex<T> {
    classes: [SizeClass<T>; usize::BITS as usize],
    /// A bit for each class that has a range.
    used: usize,
}

impl<T> Default for RangeIndex<T> {
    fn default() -> Self {
        let empty = |_| SizeClass { ends: BTreeMap::new(), longest: 0 };
        Self { classes: std::array::from_fn(empty), used: 0 }
    }
}

fn class_of(range: &Range<usize>) -> usize {
    range.len().max(1).ilog2() as usize
}

impl<T> RangeIndex<T> {
    /// `number` tells it from others with the same start.
    pub fn insert(&mut self, range: &Range<usize>, number: usize, value: T) {
        let class = &mut self.classes[class_of(range)];
        class.longest = class.longest.max(range.len());
        class.ends.insert((range.start, number), (range.end, value));
        self.used |= 1 << class_of(range);
    }

    pub fn remove(&mut self, range: &Range<usize>, number: usize) {
        let class = &mut self.classes[class_of(range)];
        class.ends.remove(&(range.start, number));
        if class.ends.is_empty() {
            class.longest = 0;
            self.used &= !(1 << class_of(range));
        }
    }

    /// The shortest come first, roughly.
    pub fn covering(&self, range: &Range<usize>) -> impl Iterator<Item = &T> {
        self.candidates(range).filter(|(end, _)| range.end <= *end).map(|(_, value)| value)
    }

    fn candidates(&self, range: &Range<usize>) -> impl Iterator<Item = &(usize, T)> {
        let mut left = self.used & usize::MAX << class_of(range);
        let classes = std::iter::from_fn(move || {
            let class = self.classes.get(left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(class)
        });
        classes.filter(|class| class.longest >= range.len()).flat_map(|class| {
            let starts = (range.end.saturating_sub(class.longest), 0)..=(range.start, usize::MAX);
            class.ends.range(starts).rev().map(|(_, found)| found)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn index_of(ranges: &[Range<usize>]) -> RangeIndex<usize> {
        let mut index = RangeIndex::default();
        ranges.iter().enumerate().for_each(|(number, range)| index.insert(range, number, number));
        index
    }

    fn ranges() -> impl Strategy<Value = Range<usize>> {
        (0..60usize, 0..40usize).prop_map(|(start, size)| start..start + size)
    }

    proptest! {
        #[test]
        fn it_finds_all_that_cover_a_range(all in prop::collection::vec(ranges(), 1..40), x in ranges()) {
            let mut index = index_of(&all);
            index.remove(&all[0], 0);
            let covers = |&at: &usize| all[at].start <= x.start && x.end <= all[at].end;
            let found: BTreeSet<_> = index.covering(&x).copied().collect();
            prop_assert_eq!(found, (1..all.len()).filter(covers).collect());
        }
    }

    #[test]
    fn a_search_looks_at_few_of_many_neighbours() {
        let equal = |at| 256 * at..256 * at + 32;
        let ragged = |at| at * at..at * at + at + 1;
        let sliding = |at| at..at + 5000;
        for range in [equal, ragged, sliding] {
            let all: Vec<_> = (0..10_000).map(range).collect();
            let index = index_of(&all);
            assert!(all.iter().all(|range| index.candidates(range).count() <= 3));
        }
    }
}
