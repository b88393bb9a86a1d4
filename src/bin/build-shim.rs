//! `build-shim TORCH_DIRECTORY OUTPUT_DIRECTORY` builds a shim to ship in the wheel.

use std::path::{PathBuf, absolute};
use std::process::ExitCode;

use cudashare::torch::{Libtorch, compile};

fn build() -> Result<PathBuf, Box<dyn std::error::Error>> {
    let arguments = std::env::args_os().skip(1).map(absolute).collect::<Result<Vec<_>, _>>()?;
    let [torch, output] = &arguments[..] else {
        return Err("usage: build-shim TORCH_DIRECTORY OUTPUT_DIRECTORY".into());
    };
    Ok(compile(&Libtorch::at(torch)?, output, || ())?)
}

fn main() -> ExitCode {
    match build() {
        Ok(shim) => println!("built {}", shim.display()),
        Err(error) => {
            eprintln!("build-shim: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
