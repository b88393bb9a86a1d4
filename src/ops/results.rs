//! What an operator is able to return. Anything else is refused before a token is spent.

use crate::Result;
use crate::frontend::Format;
use crate::wire::{Layout, Node, Tree};

pub enum Wanted {
    Tensor,
    /// `Dict(str, Tensor)`.
    Dict,
    /// A tensor of this shape and dtype.
    Exactly(Layout),
}

fn is_dict_of_tensors(tree: &Tree) -> bool {
    let [Node::Dict(_), entries @ ..] = &tree.nodes[..] else { return false };
    entries.chunks(2).all(|entry| matches!(entry, [Node::Str(_), Node::Tensor]))
}

impl Format for Wanted {
    fn accept(&self, tree: &Tree, _: &dyn Fn(&Layout) -> bool) -> Result<()> {
        let kind = |layout: &Layout| format!("{} of shape {:?}", layout.dtype, layout.shape);
        match (self, &tree.nodes[..], &tree.tensors[..]) {
            (Self::Dict, ..) if is_dict_of_tensors(tree) => {}
            (Self::Dict, ..) => bail!(
                Unsupported,
                "this value is not a dict from str to tensors, and the operator returns one. Take \
                 a single tensor with open or recv, and any other tree without the operators."
            ),
            (Self::Exactly(wanted), [Node::Tensor], [found])
                if (&wanted.dtype, &wanted.shape) != (&found.dtype, &found.shape) =>
            {
                bail!(
                    InvalidArgument,
                    "recv_copy was asked for {}, and the frame is {}. Ask for what the writer \
                     sends, or use recv for frames that vary.",
                    kind(wanted),
                    kind(found)
                )
            }
            (_, [Node::Tensor], _) => {}
            _ => bail!(
                Unsupported,
                "this value is not a single tensor, and the operator returns one. Take a dict of \
                 tensors with open_dict or recv_dict, and any other tree without the operators."
            ),
        }
        Ok(())
    }
}
