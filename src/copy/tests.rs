use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::gather::Gather;
use super::planner::plan;
use super::{ALIGNMENT, Fit, Mover, PackedValue, plan_blocks};
use crate::cuda::{Address, Place};
use crate::tensor::{LocalValue, Storage};
use crate::wire::{Dtype, Layout, Node, Tree};

const BASE: usize = 1 << 30;

/// A row of elements with a storage of its own: the storage's start, the element's size, the
/// row's offset, its length and its stride.
type Row = (usize, usize, i64, i64, i64);

fn layout(&(_, size, offset, count, stride): &Row) -> Layout {
    let dtype = Dtype::from_name(&format!("int{}", 8 * size)).unwrap();
    let offset = offset + (count - 1).max(0) * (-stride).max(0);
    Layout { offset, ..Layout::new(dtype, &[count], Some(&[stride])) }
}

fn tree(rows: &[Row]) -> (Tree, Vec<Option<Address>>) {
    let numbered = |(at, row)| Layout { storage: at as u32, ..layout(row) };
    let nodes =
        [Node::List(rows.len() as u32)].into_iter().chain(rows.iter().map(|_| Node::Tensor));
    let tree = Tree {
        nodes: nodes.collect(),
        tensors: rows.iter().enumerate().map(numbered).collect(),
        types: None,
    };
    (tree, rows.iter().map(|row| Some((Place::Host, BASE + row.0))).collect())
}

/// The address of each element, for a storage at `start`.
fn elements(layout: &Layout, start: usize) -> impl Iterator<Item = usize> {
    let at = move |n| (layout.offset + n * layout.strides[0]) as usize * layout.dtype.size();
    (0..layout.shape[0]).map(move |n| start + at(n))
}

fn rows(aligned: bool) -> impl Strategy<Value = Vec<Row>> {
    let row = (0..96usize, 0..4u32, 0..6i64, 0..6i64, -2..3i64);
    let row = row.prop_map(move |(start, log, offset, count, stride)| {
        (if aligned { start >> log << log } else { start }, 1 << log, offset, count, stride)
    });
    prop::collection::vec(row, 1..6)
}

/// Each element's address before a copy, and its offset in the block, with its size.
fn moves(rows: &[Row], fit: Fit) -> Vec<(usize, usize, usize)> {
    let (before, starts) = tree(rows);
    let mut after = before.clone();
    let plans = plan_blocks(&mut after, &starts, fit, &|_| Some(Mover::Cpu));
    let mut moves = Vec::new();
    for (index, range) in plans.iter().flat_map(|plan| &plan.storages) {
        let (old, new) = (&before.tensors[*index], &after.tensors[*index]);
        assert!(range.end <= plans[0].size && new.check(range.len() as u64).is_ok());
        let pairs = elements(old, BASE + rows[*index].0).zip(elements(new, range.start));
        moves.extend(pairs.map(|(from, to)| (from, to, old.dtype.size())));
    }
    assert_eq!(moves.len() as i64, rows.iter().map(|row| row.3).sum::<i64>());
    moves
}

fn overlap(one: usize, its_size: usize, other: usize, size: usize) -> Option<isize> {
    (one < other + size && other < one + its_size).then(|| one as isize - other as isize)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn elements_overlap_in_a_copy_exactly_as_they_did(rows in rows(true)) {
        for fit in [Fit::SameDevice, Fit::AnyDevice, Fit::Tight] {
            let moves = moves(&rows, fit);
            for (a, b) in moves.iter().flat_map(|a| moves.iter().map(move |b| (a, b))) {
                prop_assert_eq!(overlap(a.0, a.2, b.0, b.2), overlap(a.1, a.2, b.1, b.2));
            }
        }
    }

    #[test]
    fn a_copy_that_may_reach_a_gpu_is_aligned(rows in rows(false)) {
        for fit in [Fit::AnyDevice, Fit::Tight] {
            prop_assert!(moves(&rows, fit).iter().all(|(_, to, size)| to % size == 0));
        }
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_packed_value_has_the_bytes_of_each_element(rows in rows(false)) {
        let memory: Vec<u8> = (0..=255).collect();
        let (start, mut value) = (memory.as_ptr() as usize, LocalValue::default());
        value.tree.nodes.push(Node::List(rows.len() as u32));
        for row in &rows {
            // SAFETY: the vector outlives the value.
            let storage = unsafe { Storage::new(Place::Host, start + row.0..start + 256, Box::new(())) };
            value.push_tensor(layout(row), storage);
        }
        let sent = PackedValue::of(value).unwrap();
        let payload = sent.payload(&|_| unreachable!()).unwrap();
        let (got, room) = PackedValue::announced(&sent.description().unwrap(), || None).unwrap();
        prop_assert_eq!(room.range.len(), payload.range.len());
        // SAFETY: both payloads have that size, and each view lives while it is read.
        unsafe {
            (room.range.start as *mut u8).copy_from(payload.range.start as _, room.range.len());
            let places = vec![Place::Host; got.pieces.len()];
            let opened = got.unload(&places, &|_| unreachable!()).unwrap();
            let read = |at, size| std::slice::from_raw_parts(at as *const u8, size);
            for (row, new) in rows.iter().zip(&opened.tree.tensors) {
                let theirs = elements(new, opened.views[new.storage as usize].range.start);
                for (from, to) in elements(&layout(row), start + row.0).zip(theirs) {
                    prop_assert_eq!(read(from, row.1), read(to, row.1));
                }
            }
        }
    }
}

#[test]
fn storages_apart_are_copied_apart_and_only_as_far_as_they_are_reached() {
    let (mut tree, starts) = tree(&[(0, 4, 2, 3, 1), (4096, 1, 0, 5, 1), (8192, 1, 0, 0, 1)]);
    let runs = plan(&mut tree, &starts, Fit::SameDevice, &|_| None);
    let used: Vec<_> = runs.iter().map(|run| run.used.start - BASE..run.used.end - BASE).collect();
    assert_eq!(used, [8..20, 4096..4101]);
}

#[test]
fn a_long_way_into_a_storage_is_cut_only_where_it_would_cost() {
    let far = 3 << 20;
    let offset = |fit| {
        let (mut tree, starts) = tree(&[(0, 1, far + 5, 1, 1)]);
        plan(&mut tree, &starts, fit, &|_| None);
        tree.tensors[0].offset
    };
    assert_eq!(far as usize % ALIGNMENT, 0);
    assert_eq!([Fit::SameDevice, Fit::AnyDevice, Fit::Tight].map(offset), [far + 5, 5, 0]);
}

/// Each element's offset in its storage, in row-major order.
fn places(layout: &Layout) -> Vec<usize> {
    let dimensions = layout.shape.iter().zip(&layout.strides);
    dimensions.fold(vec![layout.offset as usize], |starts, (&count, &stride)| {
        let row = |start: usize| (0..count).map(move |n| (start as i64 + n * stride) as usize);
        starts.into_iter().flat_map(row).collect()
    })
}

/// A view of bytes, and the size of the storage that it just fits.
fn view(shape: &[i64], strides: &[i64]) -> (Layout, usize) {
    let mut layout = Layout::new(Dtype::BYTE, shape, Some(strides));
    let size = layout.fit_storage(BASE).unwrap().len();
    (layout, size)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    #[allow(unsafe_code)]
    fn a_gathered_view_has_its_elements_whatever_its_strides(
        inner in prop::collection::vec((1i64..30, -40i64..41), 0..4),
        far in prop::sample::select(vec![-20i64 << 20, 20 << 20]),
        far_at in 0..4usize,
    ) {
        let mut dimensions = inner;
        dimensions.insert(far_at.min(dimensions.len()), (2, far));
        let (shape, strides): (Vec<_>, Vec<_>) = dimensions.into_iter().unzip();
        let (layout, size) = view(&shape, &strides);
        let (mut memory, from) = (vec![0u8; size], places(&layout));
        from.iter().for_each(|&at| memory[at] = (at % 251) as u8);
        for mover in [Mover::Cpu, Mover::Driver] {
            let (gather, new) = Gather::plan(&layout, memory.as_ptr() as usize, mover).unwrap();
            let mut copy = vec![0u8; gather.size];
            prop_assert_eq!(new.reach(), Ok(0..gather.size as i64));
            // SAFETY: the view lies in `memory`, and the copy has the size that was asked for.
            unsafe { gather.copy(copy.as_mut_ptr() as usize) };
            let mut pairs = from.iter().zip(places(&new));
            prop_assert!(pairs.all(|(&from, to)| memory[from] == copy[to]));
        }
    }
}

/// The strides of a view's copy.
fn strides_after(shape: &[i64], strides: &[i64], mover: Mover) -> Vec<i64> {
    let mut tree = Tree::of(view(shape, strides).0);
    let runs = plan(&mut tree, &[Some((Place::Host, BASE))], Fit::Tight, &|_| Some(mover));
    assert_eq!((runs.len(), tree.tensors[0].storage), (1, 0));
    tree.tensors[0].strides.to_vec()
}

#[test]
fn strides_are_kept_up_to_16_mib_of_gaps_and_up_to_half_of_the_span() {
    let mib = 1 << 20;
    assert_eq!(strides_after(&[2], &[16 * mib + 1], Mover::Cpu), [16 * mib + 1]);
    assert_eq!(strides_after(&[2], &[16 * mib + 2], Mover::Cpu), [1]);
    assert_eq!(strides_after(&[2, 10 * mib], &[30 * mib, 1], Mover::Cpu), [30 * mib, 1]);
    assert_eq!(strides_after(&[2, 10 * mib], &[30 * mib + 1, 1], Mover::Cpu), [10 * mib, 1]);
}

#[test]
fn the_cpu_gives_row_major_order_and_the_driver_that_of_memory() {
    let (shape, strides) = ([3, 5, 1, 100], [-2, 0, 7, 1 << 20]);
    assert_eq!(strides_after(&shape, &strides, Mover::Cpu), [100, 0, 100, 1]);
    assert_eq!(strides_after(&shape, &strides, Mover::Driver), [-1, 0, 300, 3]);
}

#[test]
fn inner_gaps_stay_where_closing_them_would_fill_a_streams_queue() {
    assert_eq!(strides_after(&[512, 1000], &[1 << 20, 8], Mover::Driver), [1000, 1]);
    assert_eq!(strides_after(&[513, 1000], &[1 << 20, 8], Mover::Driver), [7993, 8]);
    assert_eq!(strides_after(&[4000, 1000], &[8200, 8], Mover::Driver), [8200, 8]);
}
