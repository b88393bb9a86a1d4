//! The `cudashare` command.

mod doctor;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

/// Share CUDA tensors between processes.
#[derive(Parser)]
#[command(name = "cudashare", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check that sharing works here, and say what to do where it does not
    Doctor(doctor::Options),
}

/// Returns the exit status. `relaunch` is the command line that starts this command again.
pub fn main(arguments: Vec<OsString>, relaunch: &[OsString]) -> i32 {
    match Arguments::try_parse_from(std::iter::once("cudashare".into()).chain(arguments)) {
        Ok(Arguments { command: Command::Doctor(options) }) => doctor::run(&options, relaunch),
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code()
        }
    }
}
