//! One safetensors file: its header, checked against its size.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::{Dtype as Stored, Metadata, TensorInfo};

use crate::wire::{Dtype, Layout};
use crate::{Error, Result};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

pub struct Shard {
    pub path: PathBuf,
    file: File,
}

/// A tensor as a file has it.
pub struct StoredTensor {
    pub key: String,
    pub layout: Layout,
    pub shard: Arc<Shard>,
    pub offset: u64,
    pub size: usize,
}

pub fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    error!(Resource, "{path:?} cannot be read: {cause}. Check the path, and its permissions.")
}

fn cut_off(path: &Path, size: u64, wanted: u64) -> Error {
    error!(
        InvalidArgument,
        "{path:?} is cut off: it has {size} bytes, and needs at least {wanted}. Download or copy \
         it again."
    )
}

/// `start` is the file's first bytes.
fn not_safetensors(path: &Path, start: &[u8]) -> Error {
    let what = match start {
        [] => "it is empty. Download or copy it again",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "it looks like a zip archive or a pickle of torch.save. Convert it with \
             safetensors.torch.save_file"
        }
        _ if start.starts_with(b"version https") => {
            "it is a Git LFS pointer. Fetch the weights with `git lfs pull`"
        }
        _ if start.starts_with(b"GGUF") => "it is a GGUF file. Use the model's safetensors files",
        _ => "it does not start with a header. Give a .safetensors file, its index or its folder",
    };
    error!(InvalidArgument, "{path:?} is not a safetensors file: {what}.")
}

fn dtype(stored: Stored) -> Option<Dtype> {
    Dtype::from_name(match stored {
        Stored::BOOL => "bool",
        Stored::U8 => "uint8",
        Stored::U16 => "uint16",
        Stored::U32 => "uint32",
        Stored::U64 => "uint64",
        Stored::I8 => "int8",
        Stored::I16 => "int16",
        Stored::I32 => "int32",
        Stored::I64 => "int64",
        Stored::F4 => "float4_e2m1fn_x2",
        Stored::F8_E4M3 => "float8_e4m3fn",
        Stored::F8_E4M3FNUZ => "float8_e4m3fnuz",
        Stored::F8_E5M2 => "float8_e5m2",
        Stored::F8_E5M2FNUZ => "float8_e5m2fnuz",
        Stored::F8_E8M0 => "float8_e8m0fnu",
        Stored::F16 => "float16",
        Stored::BF16 => "bfloat16",
        Stored::F32 => "float32",
        Stored::F64 => "float64",
        Stored::C64 => "complex64",
        _ => return None,
    })
}

fn layout(info: &TensorInfo) -> Option<Layout> {
    let shape = info.shape.iter().map(|&size| size.try_into().ok());
    let mut shape: Vec<i64> = shape.collect::<Option<_>>()?;
    // The file counts 4-bit elements, and our dtype counts pairs of them.
    if info.dtype == Stored::F4 {
        *shape.last_mut().filter(|last| **last % 2 == 0)? /= 2;
    }
    Some(Layout::new(dtype(info.dtype)?, &shape, None)).filter(|layout| layout.reach().is_ok())
}

impl Shard {
    /// The file's tensors, in the order in which they lie.
    pub fn tensors(path: &Path) -> Result<Vec<StoredTensor>> {
        let failed = |cause| unreadable(path, cause);
        // Opening a pipe would wait for its other end.
        let found = path.metadata().map_err(failed)?;
        if !found.is_file() {
            bail!(InvalidArgument, "{path:?} is not a regular file. Save the weights to one.");
        }
        let shard = Arc::new(Self { path: path.into(), file: File::open(path).map_err(failed)? });
        let (header, data_at) = shard.header(found.len())?;
        let tensor = |key: String| {
            let info = header.info(&key).expect("the header has listed it");
            let Some(layout) = layout(info) else {
                bail!(
                    Unsupported,
                    "{key:?} in {path:?} is {} of shape {:?}, which cudashare cannot carry. Save \
                     it in another dtype.",
                    info.dtype,
                    info.shape
                );
            };
            let (start, end) = info.data_offsets;
            let (offset, size) = (data_at + start as u64, end - start);
            Ok(StoredTensor { key, layout, shard: Arc::clone(&shard), offset, size })
        };
        header.offset_keys().into_iter().map(tensor).collect()
    }

    /// Returns it with the offset of the data.
    fn header(&self, size: u64) -> Result<(Metadata, u64)> {
        let (path, mut start) = (&self.path, vec![0; size.min(16) as usize]);
        self.read(&mut start, 0)?;
        let length = match start.split_first_chunk() {
            Some((length, [] | [b'{' | b' ', ..])) => u64::from_le_bytes(*length),
            None if size > 0 => return Err(cut_off(path, size, 8)),
            _ => u64::MAX,
        };
        if length > MAX_HEADER {
            return Err(not_safetensors(path, &start));
        } else if size < 8 + length {
            return Err(cut_off(path, size, 8 + length));
        }
        let mut text = vec![0; length as usize];
        self.read(&mut text, 8)?;
        let damaged = |why: String| {
            error!(
                InvalidArgument,
                "{path:?} is not a valid safetensors file: {why}. Save or download it again."
            )
        };
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|why| damaged(format!("its header is damaged ({why})")))?;
        match (8 + length).saturating_add(header.data_len() as u64) {
            wanted if size < wanted => Err(cut_off(path, size, wanted)),
            wanted if size > wanted => {
                Err(damaged(format!("{} bytes follow its last tensor", size - wanted)))
            }
            _ => Ok((header, 8 + length)),
        }
    }

    /// It reads, since a mapping of a file that shrinks meanwhile would raise `SIGBUS`.
    pub fn read(&self, into: &mut [u8], offset: u64) -> Result<()> {
        self.file.read_exact_at(into, offset).map_err(|cause| match self.file.metadata() {
            Ok(now) if cause.kind() == std::io::ErrorKind::UnexpectedEof => {
                cut_off(&self.path, now.len(), offset + into.len() as u64)
            }
            _ => unreadable(&self.path, cause),
        })
    }
}
