//! Finds the files of a checkpoint: one file, the shards of an index, or those of a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::shard::{Shard, StoredTensor, unreadable};
use crate::Result;
use crate::wire::decode_text;

const WEIGHTS: &str = ".safetensors";
const INDEX: &str = ".safetensors.index.json";
/// What Hugging Face's libraries load from a folder that has several checkpoints.
const USUAL: [&str; 2] = ["model", "diffusion_pytorch_model"];

#[derive(Deserialize)]
struct ShardIndex {
    /// The file of each key.
    weight_map: BTreeMap<String, String>,
}

pub fn read(path: &Path) -> Result<Vec<StoredTensor>> {
    let path = if path.is_dir() { choose(path)? } else { path.into() };
    let is_index = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
    let tensors = if is_index && path.is_file() { shards(&path) } else { Shard::tensors(&path) }?;
    if tensors.is_empty() {
        bail!(InvalidArgument, "{path:?} has no tensors. Give a checkpoint that has some.");
    }
    Ok(tensors)
}

/// The one file or index that a folder stands for.
fn choose(folder: &Path) -> Result<PathBuf> {
    let files = folder.read_dir().map_err(|cause| unreadable(folder, cause))?.flatten();
    let names = files.filter_map(|file| file.file_name().into_string().ok());
    // macOS leaves a "._" file beside each one that it copies.
    let names: BTreeSet<_> = names.filter(|name| !name.starts_with('.')).collect();
    let ending = |end| names.iter().filter(|name| name.ends_with(end)).collect::<Vec<_>>();
    let mut usual =
        USUAL.iter().flat_map(|stem| [WEIGHTS, INDEX].map(|end| format!("{stem}{end}")));
    if let Some(name) = usual.find(|name| names.contains(name)) {
        return Ok(folder.join(name));
    }
    match (&ending(INDEX)[..], &ending(WEIGHTS)[..]) {
        ([], []) => bail!(
            InvalidArgument,
            "{folder:?} has no {WEIGHTS} file. Give the folder that has one, or convert the \
             weights with safetensors.torch.save_file."
        ),
        ([], all @ [first, ..]) if all.iter().all(|name| name.contains("-of-")) => bail!(
            InvalidArgument,
            "{folder:?} has shards such as {first:?}, but no index. Download its \
             \"model{INDEX}\" too."
        ),
        ([one], _) | ([], [one]) => Ok(folder.join(one)),
        ([], several) | (several, _) => bail!(
            InvalidArgument,
            "{folder:?} has several checkpoints: {several:?}. Give the path of one."
        ),
    }
}

fn shards(index: &Path) -> Result<Vec<StoredTensor>> {
    let bytes = std::fs::read(index).map_err(|cause| unreadable(index, cause))?;
    let parse = |text: std::borrow::Cow<str>| {
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|why| {
            match why.is_eof() {
                true => format!("it is cut off ({why})"),
                false => why.to_string(),
            }
        })
    };
    let ShardIndex { weight_map } = decode_text(&bytes).and_then(parse).map_err(|why| {
        error!(
            InvalidArgument,
            "{index:?} is not an index of safetensors shards: {why}. Give an intact \
             \"model{INDEX}\", or a {WEIGHTS} file."
        )
    })?;
    let (mut tensors, mut found) = (Vec::new(), BTreeMap::new());
    for file in weight_map.values().collect::<BTreeSet<_>>() {
        let path = index.parent().unwrap_or(index).join(file.replace('\\', "/"));
        let listed = |error: crate::Error| error.and(format_args!("{index:?} lists it."));
        for tensor in Shard::tensors(&path).map_err(listed)? {
            // Where two shards have a key, the index decides.
            if weight_map.get(&tensor.key).is_some_and(|chosen| chosen != file) {
                continue;
            }
            if let Some(other) = found.insert(tensor.key.clone(), file) {
                bail!(
                    InvalidArgument,
                    "{:?} is in both {other:?} and {file:?}, and {index:?} does not say which \
                     counts. Save or download the checkpoint again.",
                    tensor.key
                );
            }
            tensors.push(tensor);
        }
    }
    if let Some((key, file)) = weight_map.iter().find(|(key, _)| !found.contains_key(*key)) {
        bail!(
            InvalidArgument,
            "{index:?} lists {key:?} in {file:?}, which lacks it. Use the index and the shards of \
             one checkpoint."
        );
    }
    Ok(tensors)
}
