use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Kind;
use crate::Result;

fn sample() -> Manifest {
    let id = SegmentId { owner: PeerId([7; 16]), serial: 3 };
    let route = Route::Ipc { handle: [9; 64], pid: 1 };
    Manifest {
        devices: [GpuRef { uuid: [1; 16], fence: Some(Fence { word: 2, value: 5 }) }].into(),
        segments: [SegmentRef { id, route, readonly: false }].into(),
        storages: [StorageRef {
            device: Some(0),
            segment: Some(0),
            origin: None,
            offset: 512,
            size: 24,
        }]
        .into(),
        tree: Tree::of(Layout::new(Dtype::from_name("float32").unwrap(), &[2, 3], None)),
        ..Manifest::default()
    }
}

fn decode(bytes: &[u8]) -> Result<Manifest> {
    Body::decode(bytes).map(|body| match body {
        Body::Inline(manifest) | Body::Frame(manifest, _) => manifest,
        Body::Spilled { .. } => Manifest::default(),
    })
}

#[test]
fn a_manifest_survives_with_a_later_releases_fields_after_it() {
    let mut bytes = Body::Inline(&sample()).encode();
    bytes.extend([1, 2, 3]);
    assert_eq!(decode(&bytes).unwrap(), sample());
}

#[test]
fn a_later_releases_dtype_arrives_by_name() {
    let mut manifest = sample();
    manifest.tree.tensors[0].dtype = Dtype::Later(Box::new(("posit16".into(), 2)));
    let decoded = decode(&Body::Inline(&manifest).encode()).unwrap();
    assert_eq!(decoded.tree.tensors[0].dtype.name(), "posit16");
}

#[test]
fn each_kind_of_lie_is_a_protocol_error() {
    let lies: [fn(&mut Manifest); 14] = [
        |m| m.storages[0].size = 23,
        |m| m.storages[0].offset = 513,
        |m| m.storages[0].offset = u64::MAX - 3,
        |m| m.storages[0].segment = Some(1),
        |m| m.storages[0].segment = None,
        |m| m.storages[0].device = None,
        |m| m.storages[0].origin = Some(0),
        |m| m.devices[0].fence = Some(Fence { word: FENCE_WORDS as u32, value: 1 }),
        |m| m.tree.tensors[0].storage = 1,
        |m| m.tree.tensors[0].strides[0] = -3,
        |m| m.tree.tensors[0].shape = [i64::MAX, 3][..].into(),
        |m| m.tree.tensors[0].dtype = Dtype::Later(Box::new(("float32".into(), 1))),
        |m| m.tree.nodes.push(Node::None),
        |m| m.tree.nodes.insert(0, Node::List(u32::MAX)),
    ];
    for (number, lie) in lies.iter().enumerate() {
        let mut manifest = sample();
        lie(&mut manifest);
        let outcome = decode(&Body::Inline(&manifest).encode()).map_err(|error| error.kind);
        assert_eq!(outcome, Err(Kind::Protocol), "lie {number}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn any_token_reads_back(owner: [u8; 16], index: u32, generation: u32, directory: u32) {
        let token = Token { entry: EntryId { owner: PeerId(owner), index, generation }, directory };
        prop_assert_eq!(TokenOrName::parse(token.text().as_bytes()).unwrap(), TokenOrName::Token(token));
    }

    #[test]
    fn random_text_after_the_prefix_is_no_token(text in "[0-9:]{0,3}\\PC{0,50}") {
        let text = format!("cudashare:{text}");
        prop_assert!(TokenOrName::parse(text.as_bytes()).is_err());
    }

    #[test]
    fn a_layout_reaches_exactly_from_its_lowest_element_to_its_highest(
        dimensions in prop::collection::vec((1..4i64, -9..9i64), 0..4),
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = dimensions.iter().copied().unzip();
        let mut elements = vec![0];
        for (size, stride) in dimensions {
            elements = elements.iter().flat_map(|at| (0..size).map(move |i| at + i * stride)).collect();
        }
        let layout = Layout::new(Dtype::from_name("int16").unwrap(), &shape, Some(&strides));
        let (lowest, highest) = (elements.iter().min().unwrap(), elements.iter().max().unwrap());
        prop_assert_eq!(layout.reach().unwrap(), lowest * 2..highest * 2 + 2);
    }

    #[test]
    fn a_mutated_manifest_is_refused_or_stays_within_its_storage(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut bytes = Body::Inline(&sample()).encode();
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        let manifest = decode(&bytes).unwrap_or_default();
        for tensor in &manifest.tree.tensors {
            let (reach, storage) = (tensor.reach().unwrap(), &manifest.storages[tensor.storage as usize]);
            prop_assert!(reach.start >= 0 && reach.end as u64 <= storage.size);
        }
    }
}
