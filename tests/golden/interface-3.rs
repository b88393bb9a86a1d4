//! The Rust items that came with revision 3 of the C ABI. It only has to compile.
#![allow(dead_code)]

use std::fmt::Debug;

use cudashare::{Device, Info, OpenOptions, Result, Tensor, Value};

fn functions() {
    let _: fn(OpenOptions, Option<bool>) -> OpenOptions = OpenOptions::copy;
    let _: fn(OpenOptions, bool) -> OpenOptions = OpenOptions::copy;
    let _: fn(OpenOptions, Option<Device>) -> OpenOptions = OpenOptions::device;
    let _: fn(OpenOptions, Device) -> OpenOptions = OpenOptions::device;
    let _: fn(&Value) -> Result<Info> = Value::info;
    let _: fn(&Tensor) -> Result<Info> = Tensor::info;
}

fn fields(info: Info) -> impl Clone + Debug + Default + Eq + Send + Sync {
    let _: (bool, Option<&'static str>, Option<u64>) = (info.copied, info.reason, info.version);
    let _: [&Option<String>; 2] = [&info.route, &info.name];
    info
}
