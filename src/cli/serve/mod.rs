//! `cudashare serve`: loads a safetensors checkpoint into shared memory, and publishes it.
//!
//! Every header is checked before memory is taken, and nothing is published until all is loaded.

mod shard;
mod checkpoint;
mod load;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use indicatif::DecimalBytes;

use crate::Result;
use crate::cli::output::{fail, say};
use crate::copy::Float;
use crate::cuda::{self, Gpu, Place, Stream};
use crate::os::stop;
use crate::share::{self, ShareOptions};
use crate::wire::Name;

#[derive(clap::Args)]
pub struct ServeOptions {
    /// The name that workers attach to
    name: String,
    /// A .safetensors file, the index of its shards, or a Hugging Face model folder
    path: PathBuf,
    /// cpu, cuda or cuda:N [default: cuda, or cpu where there is no GPU]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// Convert float16, bfloat16, float32 and float64 tensors to this one of them
    #[arg(long, value_name = "T", value_parser = Float::parse)]
    dtype: Option<Float>,
    /// Map the weights read-only in the workers
    #[arg(long)]
    readonly: bool,
}

pub fn run(options: &ServeOptions) -> i32 {
    stop::catch();
    match serve(options) {
        Ok(()) => 0,
        Err(error) => {
            let status = fail("serve", error.and("Nothing was published."));
            stop::requested().map_or(status, |signal| 128 + signal)
        }
    }
}

fn serve(options: &ServeOptions) -> Result<()> {
    let (name, start) = (Name::parse(options.name.as_bytes())?, Instant::now());
    share::check_free(&name)?;
    let tensors = checkpoint::read(&options.path)?;
    let reading = start.elapsed();
    let default = || if cuda::is_absent() { "cpu" } else { "cuda" };
    let place = Place::parse(options.device.as_deref().unwrap_or_else(default), Gpu::current)?;
    // Any way of loading has to start CUDA, so the time that it reports leaves that out.
    place.gpu().map(Gpu::enter).transpose()?;

    let start = Instant::now();
    let (value, _memory, bytes) = load::load(&tensors, options.dtype, place)?;
    // It stays in place. A worker that cannot map it may ask for a copy.
    let sharing = ShareOptions { readonly: options.readonly, ..ShareOptions::DEFAULT };
    share::publish(&name, value, sharing, &|gpu| Ok(Stream::legacy(gpu)))?;
    let said = say(format_args!(
        "Serving {name} on {place}: {} tensors, {}, loaded in {:.3} s. Ctrl-C ends it.",
        tensors.len(),
        DecimalBytes(bytes as u64),
        (reading + start.elapsed()).as_secs_f64()
    ));
    // Whoever started the server may be waiting for that line.
    if said.is_ok() {
        stop::wait(Duration::MAX);
    }
    share::unpublish(&name).and(said.map(drop))
}
