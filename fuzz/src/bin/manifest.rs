//! The body of an entry, and the arithmetic that trusts it once it is checked.
#![no_main]

use cudashare::Kind;
use cudashare::wire::{self, *};
use cudashare_fuzz::{check_refusal, sow};

#[allow(dead_code)]
#[path = "../../../src/copy/strides.rs"]
mod strides;

/// Tensors with up to so many bytes and elements are really copied, under the sanitizer's eye.
const SMALL: i128 = 1024;

libfuzzer_sys::fuzz_target!(init: sow("manifest", seeds()), |bytes: &[u8]| {
    match Body::decode_with_notes(bytes) {
        Ok((body, notes)) => {
            assert!(matches!(notes.causes(3).len(), 0 | 3));
            match notes.of_name.meta.decode() {
                Ok(meta) => assert_eq!(meta.as_ref().map_or(0, count_tensors), 0),
                Err(error) => check_refusal(&error, &[Kind::Protocol]),
            }
            check(&body)
        }
        Err(error) => check_refusal(&error, &[Kind::Protocol]),
    }
});

fn seeds() -> Vec<Vec<u8>> {
    let (owner, fence) = (PeerId([7; 16]), Fence { word: 2, value: 5 });
    let id = SegmentId { owner, serial: 3 };
    let scalars = [
        Node::Dict(2),
        Node::Str("key".into()),
        Node::List(4),
        Node::Bool(true),
        Node::Float(0.5),
        Node::BigInt([1; 9].into()),
        Node::Bytes([2; 3].into()),
        Node::Tuple(2),
        Node::Int(-1),
        Node::None,
    ];
    let meta = Tree { nodes: [&scalars[..], &[Node::None]].concat().into(), ..Tree::default() };
    let of_name = NameNotes { is_snapshot: true, meta: EncodedMeta::new(&meta).unwrap() };
    let label = Label::new(Some(1), Some(Box::new(meta))).unwrap();
    let spilled = Body::Spilled { segment: id, offset: 0, size: 900, checksum: 1 };
    let mut seeds = vec![spilled.encode()];
    for (route, dtype, shape, strides) in [
        (Route::Host, Dtype::BYTE, [2, 3, 4], [-12, 1, 3]),
        (Route::Host, Dtype::Later(Box::new(("posit24".into(), 3))), [2, 0, 4], [1, 1, 1]),
        (Route::Vmm, Dtype::from_name("float32").unwrap(), [5, 1, 3], [0, i64::MAX, 2]),
        (Route::Ipc { handle: [9; 64], pid: 1 }, Dtype::BYTE, [1 << 31, 1 << 31, 1], [0, 0, 1]),
    ] {
        let mut layout = Layout::new(dtype, &shape, Some(&strides));
        let size = layout.fit_storage(1 << 20).unwrap().len() as u64;
        let device = (route != Route::Host).then_some(0);
        let storage = StorageRef { device, segment: Some(0), origin: Some(0), offset: 512, size };
        let mut manifest = Manifest {
            devices: [GpuRef { uuid: [1; 16], fence: Some(fence) }].into(),
            origins: [EntryId { owner, index: 1, generation: 2 }].into(),
            inherited: [(owner, fence)].into(),
            segments: [SegmentRef { id, route, readonly: false }].into(),
            storages: [storage].into(),
            tree: Tree::of(layout),
        };
        seeds.push(Body::Inline(&manifest).encode());
        manifest.tree.nodes.insert_many(0, scalars.clone());
        let frame = Body::Frame(&manifest, &label).encode();
        let mut notes = Notes::default();
        let texts = ["[]", "é"].map(|text| TagText(text.into()));
        let tags = Tags { texts: texts[..].into(), nodes: [(0, 1), (0, 0), (10, 1)][..].into() };
        (notes.types, notes.meta_types) = (Some(Box::new(tags.clone())), Some(Box::new(tags)));
        notes.of_name = of_name.clone();
        notes.set_causes([Some(Cause::Managed), None].into_iter());
        seeds.extend([[&frame[..], &wire::encode(&notes).unwrap()].concat(), frame]);
    }
    assert!(seeds.iter().all(|seed| Body::decode(seed).is_ok()));
    seeds
}

fn check(body: &Body) {
    let encode = |body: &Body| postcard::to_stdvec(body).unwrap();
    let bytes = encode(body);
    assert_eq!(encode(&Body::decode(&bytes).unwrap()), bytes);
    match body {
        Body::Inline(manifest) => check_manifest(manifest),
        Body::Frame(manifest, label) => {
            check_manifest(manifest);
            assert_eq!(label.meta.as_deref().map_or(0, count_tensors), 0);
        }
        Body::Spilled { size, .. } => assert!(*size <= MAX_MANIFEST as u64),
    }
}

/// Follows every number as `open` does, with no further check.
fn check_manifest(manifest: &Manifest) {
    let own = manifest.devices.iter().filter_map(|device| device.fence);
    for fence in own.chain(manifest.inherited.iter().map(|&(_, fence)| fence)) {
        assert!((fence.word as usize) < FENCE_WORDS && fence.value < 1 << 62);
    }
    for storage in &manifest.storages {
        storage.origin.inspect(|&number| _ = &manifest.origins[number as usize]);
        let device = storage.device.map(|number| &manifest.devices[number as usize]);
        match storage.segment.map(|number| &manifest.segments[number as usize]) {
            Some(segment) => assert_eq!(segment.route == Route::Host, device.is_none()),
            None => assert_eq!(storage.size, 0),
        }
        assert!(storage.offset.checked_add(storage.size).is_some());
    }
    assert_eq!(count_tensors(&manifest.tree), manifest.tree.tensors.len());
    let paths = manifest.tree.paths();
    let tensors = paths.iter().filter(|(_, leaf)| **leaf == Node::Tensor);
    assert_eq!(tensors.count(), manifest.tree.tensors.len());
    for layout in &manifest.tree.tensors {
        check_layout(layout, &manifest.storages[layout.storage as usize]);
    }
}

/// A second walk, without recursion: the nodes are one whole tree, and not too deep.
fn count_tensors(tree: &Tree) -> usize {
    let mut lacking = vec![1];
    for node in &tree.nodes {
        *lacking.last_mut().expect("a node follows the tree's end") -= 1;
        match *node {
            Node::List(count) | Node::Tuple(count) => lacking.push(u64::from(count)),
            Node::Dict(count) => lacking.push(2 * u64::from(count)),
            _ => {}
        }
        assert!(lacking.len() <= MAX_DEPTH + 1);
        while lacking.pop_if(|count| *count == 0).is_some() {}
    }
    assert!(lacking.is_empty());
    if let Some(Tags { texts, nodes }) = tree.types.as_deref() {
        assert!(nodes.windows(2).all(|pair| pair[0].0 <= pair[1].0));
        for &(node, text) in nodes {
            _ = (&tree.nodes[node as usize], &texts[text as usize]);
        }
    }
    tree.nodes.iter().filter(|node| **node == Node::Tensor).count()
}

/// In 128 bits, every element lies within the storage.
fn check_layout(layout: &Layout, storage: &StorageRef) {
    let element = layout.dtype.size() as i128;
    assert!(!layout.dtype.to_string().contains(char::is_control));
    assert!(storage.device.is_none() || i128::from(storage.offset) % element == 0);
    assert!(layout.shape.len() == layout.strides.len() && layout.shape.len() <= MAX_DIMENSIONS);
    assert!(layout.shape.iter().all(|&size| size >= 0));
    let count: i128 = layout.shape.iter().map(|&size| i128::from(size)).product();
    if count == 0 {
        return;
    }
    let dimensions = layout.shape.iter().zip(&layout.strides);
    let spans = dimensions.map(|(&size, &stride)| i128::from(size - 1) * i128::from(stride));
    let first = i128::from(layout.offset) + spans.clone().map(|span| span.min(0)).sum::<i128>();
    let last = i128::from(layout.offset) + spans.map(|span| span.max(0)).sum::<i128>();
    let end = (last + 1) * element;
    assert!(first >= 0 && end <= storage.size.into());
    if end <= SMALL && count * element <= SMALL {
        check_copies(layout, end as usize);
    }
}

/// Both ways of packing a strided tensor give its elements in row-major order.
fn check_copies(layout: &Layout, size: usize) {
    let storage: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
    let (element, mut places) = (layout.dtype.size(), vec![layout.offset]);
    for (&count, &stride) in layout.shape.iter().zip(&layout.strides) {
        places = places.iter().flat_map(|at| (0..count).map(move |i| at + i * stride)).collect();
    }
    let bytes_of = |&place: &i64| &storage[place as usize * element..][..element];
    let expected: Vec<u8> = places.iter().flat_map(bytes_of).copied().collect();
    let (strides, start) = (strides::Strides::of(layout), storage.as_ptr() as usize);
    let (plan, lowest) = (strides.by_way_of_packing(), layout.reach().unwrap().start as usize);
    let [mut direct, mut indirect, mut packed] =
        [expected.len(), expected.len(), plan.size].map(|size| vec![0u8; size]);
    let address = |bytes: &mut Vec<u8>| bytes.as_mut_ptr() as usize;
    // SAFETY: each list has the size that its layout needs, which is the claim under test.
    unsafe {
        strides.direct().copy(address(&mut direct), start + layout.offset as usize * element);
        plan.squeeze.copy(address(&mut packed), start + lowest);
        plan.arrange.copy(address(&mut indirect), address(&mut packed) + plan.first);
    }
    assert!(direct == expected && indirect == expected);
}
