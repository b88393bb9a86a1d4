//! relay.c in Rust, with no libtorch: `cargo run --example relay FROM TO`.
//!
//! It publishes what is published as FROM under the name TO, with no copy. Then it adds 1 to each
//! float32 frame of the channel FROM, and sends that on the channel TO, until FROM is closed.

use std::time::Duration;

use cudashare::{Layout, OpenOptions, Reader, SendOptions, Writer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = &arguments[..] else { return Err("usage: relay FROM TO".into()) };
    let patience = Duration::from_secs(60);

    cudashare::publish(to, &OpenOptions::new().timeout(patience).open(from)?)?;

    let writer = Writer::open(to)?;
    writer.wait_for_readers(1, patience)?;
    for frame in &Reader::open(from)? {
        let frame = frame?;
        let x = frame.data.into_tensor()?;
        let sums: Vec<f32> = x.to_vec::<f32>()?.iter().map(|value| value + 1.0).collect();
        let slot = writer.loan(Layout::of::<f32>(x.shape()), x.device())?;
        slot.copy_from_slice(&sums)?;
        slot.send_with(&SendOptions::new().meta(frame.meta).timestamp_ns(frame.timestamp_ns))?;
    }
    Ok(())
}
