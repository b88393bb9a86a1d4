//! relay.rs with tch's tensors: `cargo run --features tch --example relay_tch FROM TO`.

use std::time::Duration;

use cudashare::{OpenOptions, ReaderOptions, SendOptions, Stream, Writer};
use tch::{Device, Tensor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = &arguments[..] else { return Err("usage: relay_tch FROM TO".into()) };
    let (patience, stream) = (Duration::from_secs(60), Stream::torch());

    let published = OpenOptions::new().timeout(patience).stream(&stream).open(from)?;
    cudashare::publish(to, &Tensor::try_from(&published)?)?;

    let writer = Writer::open(to)?;
    writer.wait_for_readers(1, patience)?;
    for frame in &ReaderOptions::new().stream(&stream).open([from])? {
        let frame = frame?;
        let x = Tensor::try_from(&frame.data)?;
        // On the CPU only so that it also runs on the tests' simulated CUDA, which has no kernels.
        let sums = (x.to(Device::Cpu) + 1.0).to(x.device());
        let options = SendOptions::new().meta(frame.meta).timestamp_ns(frame.timestamp_ns);
        writer.send_with(&sums, &options)?;
    }
    Ok(())
}
