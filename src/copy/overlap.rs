//! Finds the views that are mostly gaps, and share no byte with another leaf.
//!
//! Spans alone cannot tell: two columns of a matrix share none. Views share a byte if a sum of
//! multiples of their strides gives the distance between them. That is quick to decide for slices
//! of one array and hard in general, so the search has a budget, and in doubt they overlap.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use super::gather::{is_wasteful, moving, used_bytes};
use crate::cuda::Address;
use crate::wire::{Layout, Tree};

/// A step of the search takes about as long as copying this much, which is what it may save.
const BYTES_PER_STEP: usize = 128;

struct Leaf<'a> {
    number: usize,
    layout: &'a Layout,
    place: i32,
    span: Range<usize>,
}

impl Leaf<'_> {
    fn is_wasteful(&self) -> bool {
        is_wasteful(self.span.len(), used_bytes(self.layout))
    }
}

/// Their numbers among the tree's tensors. Only storages with an address count.
#[inline]
pub fn lone_wasteful_views(tree: &Tree, starts: &[Option<Address>]) -> Vec<usize> {
    let leaves = tree.tensors.iter().enumerate().filter_map(|(number, layout)| {
        let (place, start) = starts[layout.storage as usize]?;
        let reach = layout.reach().ok().filter(|reach| !reach.is_empty())?;
        let span = start + reach.start as usize..start + reach.end as usize;
        Some(Leaf { number, layout, place: place.ordinal(), span })
    });
    if leaves.clone().any(|leaf| leaf.is_wasteful()) {
        search(leaves.collect())
    } else {
        Vec::new()
    }
}

#[cold]
fn search(mut leaves: Vec<Leaf>) -> Vec<usize> {
    leaves.sort_unstable_by_key(|leaf| (leaf.place, leaf.span.start));
    let (mut found, mut rest) = (Vec::new(), &leaves[..]);
    while let [first, ..] = rest {
        let mut end = first.span.end;
        let joins = |leaf: &&Leaf| {
            let joins = leaf.place == first.place && leaf.span.start < end;
            end = if joins { end.max(leaf.span.end) } else { end };
            joins
        };
        let group;
        (group, rest) = rest.split_at(rest.iter().take_while(joins).count());
        found.extend(lone_among(group, end - first.span.start).unwrap_or_default());
    }
    found
}

/// `group` is leaves whose spans chain. `None` if they are better copied as they lie.
fn lone_among(group: &[Leaf], span: usize) -> Option<Vec<usize>> {
    // All the columns of a matrix waste nothing between them.
    let used = group.iter().map(|leaf| used_bytes(leaf.layout)).fold(0, usize::saturating_add);
    is_wasteful(span, used).then_some(())?;
    let mut is_lone: Vec<bool> = group.iter().map(Leaf::is_wasteful).collect();
    let mut budget = span / BYTES_PER_STEP;
    for (at, leaf) in group.iter().enumerate() {
        let mut others = 0..group.len();
        while let Some(other) = others.next().filter(|_| is_lone[at]) {
            budget = budget.checked_sub(1)?;
            // An earlier one that is still lone has been compared with this one.
            let is_known = other == at || other < at && is_lone[other];
            if !is_known && share_a_byte(leaf, &group[other], &mut budget)? {
                (is_lone[at], is_lone[other]) = (false, false);
            }
        }
    }
    Some(group.iter().zip(is_lone).filter_map(|(leaf, lone)| lone.then_some(leaf.number)).collect())
}

/// A stride in bytes, and the most times that it can be taken.
type Term = (usize, usize);

/// `None` if the budget ran out.
fn share_a_byte(one: &Leaf, other: &Leaf, budget: &mut usize) -> Option<bool> {
    if one.span.end <= other.span.start || other.span.end <= one.span.start {
        return Some(false);
    }
    // Going up from the first byte of one and down from the last of the other, the ways must meet.
    let (mut terms, mut slack) = (SmallVec::<[Term; 8]>::new(), 0);
    for layout in [one.layout, other.layout] {
        let size = layout.dtype.size();
        let term = |at: usize| {
            (layout.strides[at].unsigned_abs() as usize * size, layout.shape[at] as usize - 1)
        };
        terms.extend(moving(layout).map(term));
        slack += size - 1;
    }
    terms.sort_unstable_by_key(|&(stride, _)| Reverse(stride));
    terms.dedup_by(|next, term| {
        term.1 += if next.0 == term.0 { next.1 } else { 0 };
        next.0 == term.0
    });
    while let Some(&(stride, times)) = terms.last().filter(|term| term.0 <= slack + 1) {
        slack += stride * times;
        terms.pop();
    }
    reaches(&terms, slack, other.span.end - 1 - one.span.start, budget)
}

/// Whether a sum of the terms, the longest first, comes within `slack` below the distance.
fn reaches(terms: &[Term], slack: usize, distance: usize, budget: &mut usize) -> Option<bool> {
    *budget = budget.checked_sub(terms.len())?;
    let Some((&(stride, times), shorter)) = terms.split_first() else {
        return Some(distance <= slack);
    };
    if distance % shorter.iter().fold(stride, |all, term| gcd(all, term.0)) > slack {
        return Some(false);
    }
    let rest = slack + shorter.iter().map(|(stride, times)| stride * times).sum::<usize>();
    for taken in distance.saturating_sub(rest).div_ceil(stride)..=times.min(distance / stride) {
        if reaches(shorter, slack, distance - taken * stride, budget)? {
            return Some(true);
        }
    }
    Some(false)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::wire::Dtype;

    /// A view, and the address of each of its bytes.
    fn views() -> impl Strategy<Value = (Layout, BTreeSet<usize>)> {
        let dimensions = prop::collection::vec((1i64..5, -20i64..21), 0..4);
        (dimensions, 0..3u32, 1000..1060usize).prop_map(|(dimensions, log, first)| {
            let mut bytes: Vec<_> = (first..first + (1 << log)).collect();
            for &(count, stride) in &dimensions {
                let row =
                    |at: usize| (0..count).map(move |n| (at as i64 + ((n * stride) << log)) as _);
                bytes = bytes.into_iter().flat_map(row).collect();
            }
            let (shape, strides): (Vec<_>, Vec<_>) = dimensions.into_iter().unzip();
            let dtype = Dtype::from_name(&format!("int{}", 8 << log)).unwrap();
            (Layout::new(dtype, &shape, Some(&strides)), bytes.into_iter().collect())
        })
    }

    fn leaf((layout, bytes): &(Layout, BTreeSet<usize>)) -> Leaf<'_> {
        let span = *bytes.first().unwrap()..bytes.last().unwrap() + 1;
        Leaf { number: 0, layout, place: -1, span }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn the_search_agrees_with_a_list_of_every_byte(one in views(), other in views()) {
            let found = share_a_byte(&leaf(&one), &leaf(&other), &mut 1_000_000);
            prop_assert_eq!(found, Some(!one.1.is_disjoint(&other.1)));
        }
    }

    #[test]
    fn a_search_that_would_cost_more_than_the_copy_keeps_all_strides() {
        let column = Layout::new(Dtype::BYTE, &[2], Some(&[32 << 20]));
        let lone = |count| {
            let leaf =
                |at| Leaf { number: at, layout: &column, place: -1, span: at..at + (32 << 20) + 1 };
            search((0..count).map(leaf).collect()).len()
        };
        assert_eq!([100, 100_000].map(lone), [100, 0]);
    }
}
