use std::convert::Infallible;

use super::{StreamChoice, ValueBuilder, rebuild};
use crate::Kind;
use crate::wire::{MAX_DEPTH, MAX_MANIFEST, Node};

fn builder() -> ValueBuilder {
    ValueBuilder::new(None, None)
}

#[test]
fn a_tree_is_rebuilt_as_it_was_built() {
    let mut tree = builder();
    tree.begin(Node::Dict, 2).unwrap();
    tree.scalar(Node::Int(1)).unwrap();
    tree.begin(Node::List, 0).map(|()| tree.end()).unwrap();
    tree.scalar(Node::Int(2)).unwrap();
    tree.begin(Node::Tuple, 1).and_then(|()| tree.scalar(Node::None)).unwrap();
    let spell =
        |node, items: Vec<String>| Ok::<_, Infallible>(format!("{node:?}[{}]", items.join(" ")));
    let Ok(text) = rebuild(*tree.into_meta(), |_| unreachable!(), spell);
    assert_eq!(text, "Dict(2)[Int(1)[] List(0)[] Int(2)[] Tuple(1)[None[]]]");
}

#[test]
fn a_cycle_is_stopped_at_the_deepest_level_and_siblings_do_not_count() {
    let mut tree = builder();
    for _ in 0..MAX_DEPTH {
        tree.begin(Node::List, 0).map(|()| tree.end()).unwrap();
        tree.begin(Node::List, 2).unwrap();
    }
    assert_eq!(tree.begin(Node::List, 1).unwrap_err().kind, Kind::NotShareable);
}

#[test]
fn text_is_counted_over_the_whole_tree() {
    let (mut tree, half) = (builder(), || Node::Bytes(vec![0; MAX_MANIFEST / 2].into()));
    tree.scalar(half()).and_then(|()| tree.scalar(half())).unwrap();
    assert_eq!(tree.scalar(Node::Str("x".into())).unwrap_err().kind, Kind::NotShareable);
}

#[test]
#[allow(unsafe_code)]
fn a_given_stream_is_the_same_only_as_its_clones() {
    // SAFETY: it is never used.
    let given = || unsafe { StreamChoice::given(4096, None, None) };
    let (one, legacy) = (given(), StreamChoice::Legacy);
    assert!(one.is_same(&one.clone()) && legacy.is_same(&StreamChoice::default()));
    assert!(!one.is_same(&given()) && !one.is_same(&legacy));
}
