//! `cudashare keep`, which runs the keeper, and `cudashare rm`.

use std::time::Duration;

use super::output::{fail, say};
use crate::Result;
use crate::os::stop;
use crate::share::{self, Keeper};
use crate::wire::Name;

const TICK: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct RmOptions {
    /// The names to free
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

pub fn keep() -> i32 {
    stop::catch();
    let run = || -> Result<()> {
        let mut keeper = Keeper::start()?;
        say(format_args!("Keeping names in {}. Ctrl-C ends it, and them.", keeper.directory()))?;
        while stop::requested().is_none() {
            keeper.attend(TICK);
        }
        Ok(())
    };
    run().map_or_else(|error| fail("keep", error), |()| 0)
}

pub fn remove(RmOptions { names }: &RmOptions) -> i32 {
    let remove = |name: &String| share::unpublish(&Name::parse(name.as_bytes())?);
    names.iter().filter_map(|name| remove(name).err()).fold(0, |_, error| fail("rm", error))
}
