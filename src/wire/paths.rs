//! Names each leaf of a tree by the keys that lead to it, which do not depend on a dict's order.

use std::fmt::Write;
use std::slice::Iter;

use sha2::{Digest, Sha256};

use super::{Node, Tree};

/// A longer path ends in a hash, since each leaf has a copy of its keys.
const MAX_PATH: usize = 160;

impl Tree {
    /// Each leaf of a checked tree, in order, with a path such as `["layers"][3]`. No two leaves of
    /// dicts with distinct keys have the same.
    pub fn paths(&self) -> Vec<(String, &Node)> {
        let mut leaves = Vec::with_capacity(self.tensors.len());
        walk(&mut self.nodes.iter(), &mut String::new(), &mut leaves);
        leaves
    }
}

fn walk<'a>(nodes: &mut Iter<'a, Node>, path: &mut String, leaves: &mut Vec<(String, &'a Node)>) {
    let (node, length) = (nodes.next().expect("it is checked"), path.len());
    let (Node::List(count) | Node::Tuple(count) | Node::Dict(count)) = *node else {
        return leaves.push((path.clone(), node));
    };
    for index in 0..count {
        path.push('[');
        match node {
            Node::Dict(_) => spell(nodes, path),
            _ => _ = write!(path, "{index}"),
        }
        path.push(']');
        if path.len() <= MAX_PATH {
            walk(nodes, path, leaves);
        } else {
            let hash = Sha256::digest(&path);
            let hash = u128::from_be_bytes(std::array::from_fn(|at| hash[at]));
            walk(
                nodes,
                &mut format!("{}…{hash:032x}", &path[..path.floor_char_boundary(64)]),
                leaves,
            );
        }
        path.truncate(length);
    }
}

fn spell(nodes: &mut Iter<Node>, path: &mut String) {
    let _ = match nodes.next().expect("it is checked") {
        Node::Str(text) => write!(path, "{text:?}"),
        Node::Int(number) => write!(path, "{number}"),
        &Node::Tuple(count) => {
            path.push('(');
            for _ in 0..count {
                spell(nodes, path);
                path.push(',');
            }
            write!(path, ")")
        }
        other => write!(path, "{other:?}"),
    };
}
