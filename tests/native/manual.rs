//! The Rust code of docs/cpp-and-rust.md, which tests/release/test_docs.py compares and runs.

use cudashare::{Device, Reader, Tensor};

fn main() -> Result<(), cudashare::Error> {
    let x = Tensor::from_slice(&[1.0f32, 2.0], &[2], Device::Cuda(0))?;
    let token = cudashare::share(&x)?;

    for frame in &Reader::open("camera")? {
        let pixels: Vec<u8> = frame?.data.into_tensor()?.to_vec()?;
        println!("{pixels:?}");
    }
    println!("{token}");
    Ok(())
}
