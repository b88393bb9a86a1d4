//! A Hugging Face model's configuration, which travels in `meta` for `load_pretrained`.

use std::io::ErrorKind;
use std::path::Path;

use super::shard::unreadable;
use crate::Result;
use crate::wire::{EncodedMeta, Node, Tree, decode_text};

const FILES: [&str; 2] = ["config.json", "generation_config.json"];

/// The texts of those that lie beside the checkpoint, by their names.
pub fn read(checkpoint: &Path) -> Result<EncodedMeta> {
    let folder = checkpoint.parent().filter(|_| !checkpoint.is_dir()).unwrap_or(checkpoint);
    let mut tree = Tree::default();
    for file in FILES {
        let path = folder.join(file);
        let bytes = match std::fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            other => other.map_err(|cause| unreadable(&path, cause))?,
        };
        let text = decode_text(&bytes).map_err(|why| {
            error!(InvalidArgument, "{path:?} cannot be read: {why}. Save it as UTF-8.")
        })?;
        tree.nodes
            .extend([file, text.trim_start_matches('\u{feff}')].map(|it| Node::Str(it.into())));
    }
    if tree.nodes.is_empty() {
        return Ok(EncodedMeta::default());
    }
    tree.nodes.insert(0, Node::Dict(tree.nodes.len() as u32 / 2));
    EncodedMeta::new(&tree)
}
