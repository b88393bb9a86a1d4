//! The Rust interface of release 0.1.0. This compiles for as long as that release's programs do.
//!
//! A generic function is named with type parameters that have only the release's bounds, so a
//! tighter bound fails too.
#![allow(dead_code, clippy::type_complexity, clippy::extra_unused_type_parameters)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;
use std::time::Duration;

use cudashare::{
    Block, Device, Dtype, Element, Error, Frame, Kind, Layout, Loan, Mode, OpenOptions, Reader,
    ReaderOptions, SendOptions, ShareOptions, Shareable, SharedStream, Stream, Tensor, Value,
    Writer, WriterOptions,
};

type Result<T> = std::result::Result<T, Error>;

macro_rules! implement {
    ([$($type:ty),+]: $($bounds:tt)+) => {
        const _: () = {
            const fn implements<T: $($bounds)+>() {}
            $(implements::<$type>();)+
        };
    };
}

implement!([Device, Dtype, Error, Kind, Layout, Mode, Stream, Tensor, Value]: Clone + Debug);
implement!([Device, Dtype, Error, Kind, Layout, Mode, Stream, Tensor, Value]: Send + Sync + Unpin);
implement!([OpenOptions, ReaderOptions, SendOptions, ShareOptions, WriterOptions]:
    Clone + Debug + Default + Send + Sync + Unpin);
implement!([Frame, Reader, SharedStream, Writer]: Send + Sync + Unpin);
implement!([Loan]: Send + Unpin);
implement!([Block]: Unpin);
implement!([Device, Dtype, Error, Kind, Layout, Mode]: UnwindSafe + RefUnwindSafe);
implement!([SharedStream, Writer, WriterOptions]: UnwindSafe + RefUnwindSafe);
implement!([Device, Kind, Mode]: Copy + Eq);
implement!([Device]: Hash + Display);
implement!([Dtype]: Eq + Display + FromStr<Err = Error>);
implement!([Error]: std::error::Error);
implement!([Frame]: Debug);
implement!([Layout]: PartialEq);
implement!([Loan]: Deref<Target = Tensor>);
implement!([&Reader]: Iterator<Item = Result<Frame>>);
implement!([Stream, Value]: Default);
implement!([Tensor, Value]: Shareable);
implement!([Value]: From<Tensor> + From<bool> + From<i32> + From<i64> + From<f64> + From<String>);
implement!([Value]: From<Vec<Value>> + for<'a> From<&'a str> + for<'a> From<&'a [u8]>);
implement!([u8, u16, u32, u64, i8, i16, i32, i64, f32, f64]: Element);

/// A block ends on the thread that began it. If it were `Send`, both impls would fit.
fn a_block_is_not_send() {
    trait Fits<Impl> {
        fn once() {}
    }
    impl<T> Fits<()> for T {}
    impl<T: Send> Fits<u8> for T {}
    <Block as Fits<_>>::once();
}

fn traits<T: Element>(
    element: T,
    _: &dyn Shareable,
) -> impl Copy + Default + Send + Sync + 'static {
    element
}

fn errors<T, E>(Error { kind, message }: Error) -> (Kind, String) {
    let _: fn(cudashare::Result<T>) -> Result<T> = |result| result;
    let _: fn(cudashare::Result<T, E>) -> std::result::Result<T, E> = |result| result;
    let _: fn(Kind) -> &'static str = Kind::class;
    (kind, message)
}

// A program may cast these, and may match `Mode` and `Device` with no wildcard.
const _: () = {
    assert!(Kind::BadToken as u8 == 0);
    assert!(Kind::NotFound as u8 == 1);
    assert!(Kind::NotShareable as u8 == 2);
    assert!(Kind::Unsupported as u8 == 3);
    assert!(Kind::NameTaken as u8 == 4);
    assert!(Kind::Timeout as u8 == 5);
    assert!(Kind::Closed as u8 == 6);
    assert!(Kind::PeerDied as u8 == 7);
    assert!(Kind::TooManyHeld as u8 == 8);
    assert!(Kind::Protocol as u8 == 9);
    assert!(Kind::Cuda as u8 == 10);
    assert!(Kind::InvalidArgument as u8 == 11);
    assert!(Kind::Resource as u8 == 12);
    assert!(Kind::Interrupted as u8 == 13);
    assert!(Mode::All as u8 == 0);
    assert!(Mode::Queue as u8 == 1);
    assert!(Mode::Latest as u8 == 2);
};

fn variants(mode: Mode, device: Device) {
    let (Mode::All | Mode::Queue | Mode::Latest) = mode;
    let (Device::Cpu | Device::Cuda(_)) = device;
    let _: fn(u32) -> Device = Device::Cuda;
}

fn values<Key, Entries, Timeout>()
where
    Key: Into<String>,
    Entries: IntoIterator<Item = (Key, Value)>,
    Timeout: Into<Option<Duration>>,
{
    let _: Value = Value::None;
    let _: fn(Tensor) -> Value = Value::Tensor;
    let _: fn(bool) -> Value = Value::Bool;
    let _: fn(i64) -> Value = Value::Int;
    let _: fn(Vec<u8>) -> Value = Value::BigInt;
    let _: fn(f64) -> Value = Value::Float;
    let _: fn(String) -> Value = Value::Str;
    let _: fn(Vec<u8>) -> Value = Value::Bytes;
    let _: fn(Vec<Value>) -> Value = Value::List;
    let _: fn(Vec<Value>) -> Value = Value::Tuple;
    let _: fn(Vec<(Value, Value)>) -> Value = Value::Dict;

    let _: fn(Entries) -> Value = Value::dict::<Key>;
    let _: for<'a> fn(&'a Value, &str) -> Option<&'a Value> = Value::get;
    let _: fn(&Value) -> Option<&Tensor> = Value::as_tensor;
    let _: fn(&Value) -> Option<i64> = Value::as_int;
    let _: fn(&Value) -> Option<f64> = Value::as_float;
    let _: fn(&Value) -> Option<&str> = Value::as_str;
    let _: fn(Value) -> Result<Tensor> = Value::into_tensor;
    let _: fn(&Value, Timeout) -> Result<()> = Value::wait;
}

fn tensors_of(value: &Value) -> impl Iterator<Item = &Tensor> + Send + Sync {
    Value::tensors(value)
}

/// A `Drop` for `Value` or `Frame` would forbid these moves.
fn fields(frame: Frame) -> (Option<Tensor>, Value, u64, i64, u64, u64) {
    let Frame { data, meta, seq, timestamp_ns, dropped, epoch, .. } = frame;
    let tensor = if let Value::Tensor(tensor) = data { Some(tensor) } else { None };
    (tensor, meta, seq, timestamp_ns, dropped, epoch)
}

fn tensors<T, Owner, SyncOwner, Timeout>()
where
    T: Element,
    Owner: Send + 'static,
    SyncOwner: Send + Sync + 'static,
    Timeout: Into<Option<Duration>>,
{
    let _: fn() -> Dtype = Dtype::of::<T>;
    let _: fn(&Dtype) -> &str = Dtype::name;
    let _: fn(&Dtype) -> usize = Dtype::size;

    let _: fn(&[i64], Dtype) -> Layout = Layout::new;
    let _: fn(&[i64]) -> Layout = Layout::of::<T>;
    let _: fn(Layout, &[i64]) -> Layout = Layout::strided;

    let _: fn() -> Stream = Stream::torch;
    let _: unsafe fn(*mut c_void, SyncOwner) -> Stream = Stream::from_raw;

    let _: fn(Layout, Device) -> Result<Tensor> = Tensor::empty;
    let _: fn(Layout, Device, &Stream) -> Result<Tensor> = Tensor::empty_on;
    let _: fn(&[T], &[i64], Device) -> Result<Tensor> = Tensor::from_slice::<T>;
    let _: unsafe fn(*mut c_void, Layout, SyncOwner) -> Result<Tensor> = Tensor::from_host_pointer;
    let _: unsafe fn(*mut c_void, Layout, Owner, &Stream) -> Result<Tensor> =
        Tensor::from_device_pointer;
    let _: unsafe fn(*const c_void, Layout, &Stream) -> Result<Tensor> =
        Tensor::copy_of_device_pointer;
    let _: fn(&[u8; 64], usize, Layout, u32, &Stream) -> Result<Tensor> = Tensor::open_ipc_handle;
    let _: fn(&Tensor) -> Dtype = Tensor::dtype;
    let _: fn(&Tensor) -> &[i64] = Tensor::shape;
    let _: fn(&Tensor) -> &[i64] = Tensor::strides;
    let _: fn(&Tensor) -> usize = Tensor::len;
    let _: fn(&Tensor) -> bool = Tensor::is_empty;
    let _: fn(&Tensor) -> Device = Tensor::device;
    let _: fn(&Tensor) -> &Stream = Tensor::stream;
    let _: fn(&Tensor) -> *mut c_void = Tensor::data_ptr;
    let _: fn(&Tensor) -> bool = Tensor::is_contiguous;
    let _: fn(&Tensor) -> bool = Tensor::is_readonly;
    let _: fn(&Tensor) -> bool = Tensor::is_conjugate;
    let _: fn(&Tensor) -> bool = Tensor::is_negative;
    let _: fn(&Tensor, Layout, i64) -> Result<Tensor> = Tensor::view;
    let _: fn(&Tensor, &Stream) -> Result<Tensor> = Tensor::on;
    let _: fn(&Tensor, &Stream) -> Result<()> = Tensor::record_stream;
    let _: fn(&Tensor, Timeout) -> Result<()> = Tensor::wait;
    let _: fn(&Tensor) -> Result<Vec<T>> = Tensor::to_vec::<T>;
    let _: fn(&Tensor, &[T]) -> Result<()> = Tensor::copy_from_slice::<T>;

    let _: fn() -> Result<()> = cudashare::load_ops;
}

fn sharing<Shared, Source, Count, Flag, Timeout>()
where
    Shared: Shareable,
    Source: AsRef<[u8]>,
    Count: Into<Option<i64>>,
    Flag: Into<Option<bool>>,
    Timeout: Into<Option<Duration>>,
{
    let _: fn(&Shared) -> Result<String> = cudashare::share;
    let _: fn(Source) -> Result<Value> = cudashare::open;
    let _: fn(&str, &Shared) -> Result<u64> = cudashare::publish;
    let _: fn(&str) -> Result<()> = cudashare::unpublish;
    let _: fn(&str, u64, Timeout) -> Result<u64> = cudashare::wait_published;
    let _: fn(&str) -> Result<()> = cudashare::revoke;
    let _: fn(Option<&str>, Timeout) -> Result<bool> = cudashare::wait_opened;
    let _: fn(&str, Timeout) -> Result<bool> = cudashare::wait_released;
    let _: fn() -> BTreeMap<&'static str, usize> = cudashare::stats;

    let _: fn() -> ShareOptions = ShareOptions::new;
    let _: fn(ShareOptions, Count) -> ShareOptions = ShareOptions::readers;
    let _: fn(ShareOptions, Timeout) -> ShareOptions = ShareOptions::ttl;
    let _: fn(ShareOptions, Flag) -> ShareOptions = ShareOptions::copy;
    let _: fn(ShareOptions, bool) -> ShareOptions = ShareOptions::readonly;
    let _: fn(ShareOptions, &Stream) -> ShareOptions = ShareOptions::stream;
    let _: fn(&ShareOptions, &Shared) -> Result<String> = ShareOptions::share;
    let _: fn(&ShareOptions, &str, &Shared) -> Result<u64> = ShareOptions::publish;

    let _: fn() -> OpenOptions = OpenOptions::new;
    let _: fn(OpenOptions, Timeout) -> OpenOptions = OpenOptions::timeout;
    let _: fn(OpenOptions, &Stream) -> OpenOptions = OpenOptions::stream;
    let _: fn(&OpenOptions, Source) -> Result<Value> = OpenOptions::open;
}

fn writing<Shared, Meta, Place, Time, Timeout>()
where
    Shared: Shareable,
    Meta: Into<Value>,
    Place: Into<Option<Device>>,
    Time: Into<Option<i64>>,
    Timeout: Into<Option<Duration>>,
{
    let _: fn() -> WriterOptions = WriterOptions::new;
    let _: fn(WriterOptions, i64) -> WriterOptions = WriterOptions::depth;
    let _: fn(WriterOptions, Place) -> WriterOptions = WriterOptions::device;
    let _: fn(&WriterOptions, &str) -> Result<Writer> = WriterOptions::open;

    let _: fn() -> SendOptions = SendOptions::new;
    let _: fn(SendOptions, Meta) -> SendOptions = SendOptions::meta;
    let _: fn(SendOptions, Time) -> SendOptions = SendOptions::timestamp_ns;
    let _: fn(SendOptions, Timeout) -> SendOptions = SendOptions::timeout;
    let _: fn(SendOptions, &Stream) -> SendOptions = SendOptions::stream;

    let _: fn(&str) -> Result<Writer> = Writer::open;
    let _: fn(&Writer, &Shared) -> Result<u64> = Writer::send;
    let _: fn(&Writer, &Shared, &SendOptions) -> Result<u64> = Writer::send_with;
    let _: fn(&Writer, Layout, Place) -> Result<Loan> = Writer::loan;
    let _: fn(&Writer, Layout, Place, &SendOptions) -> Result<Loan> = Writer::loan_with;
    let _: fn(&Writer, usize, Timeout) -> Result<usize> = Writer::wait_for_readers;
    let _: fn(&Writer) -> Result<()> = Writer::close;

    let _: fn(Loan) -> Result<u64> = Loan::send;
    let _: fn(Loan, &SendOptions) -> Result<u64> = Loan::send_with;
}

fn reading<Names, Place, Timeout, Window>()
where
    Names: IntoIterator<Item: AsRef<[u8]>>,
    Place: Into<Option<Device>>,
    Timeout: Into<Option<Duration>>,
    Window: Into<Option<Duration>>,
{
    let _: fn() -> ReaderOptions = ReaderOptions::new;
    let _: fn(ReaderOptions, Mode) -> ReaderOptions = ReaderOptions::mode;
    let _: fn(ReaderOptions, bool) -> ReaderOptions = ReaderOptions::host_wait;
    let _: fn(ReaderOptions, bool) -> ReaderOptions = ReaderOptions::reconnect;
    let _: fn(ReaderOptions, Duration) -> ReaderOptions = ReaderOptions::spin;
    let _: fn(ReaderOptions, Place) -> ReaderOptions = ReaderOptions::device;
    let _: fn(ReaderOptions, Timeout) -> ReaderOptions = ReaderOptions::timeout;
    let _: fn(ReaderOptions, &Stream) -> ReaderOptions = ReaderOptions::stream;
    let _: fn(&ReaderOptions, Names) -> Result<Reader> = ReaderOptions::open;

    let _: fn(&str) -> Result<Reader> = Reader::open;
    let _: fn(&Reader, Timeout) -> Result<Frame> = Reader::recv;
    let _: fn(&Reader, Timeout, &Stream) -> Result<Frame> = Reader::recv_on;
    let _: fn(&Reader, Timeout, Window) -> Result<Vec<Frame>> = Reader::gather;
    let _: fn(&Reader, Timeout, Window, &Stream) -> Result<Vec<Frame>> = Reader::gather_on;
    let _: fn(&Reader) -> Result<RawFd> = Reader::fileno;
    let _: fn(&Reader) = Reader::close;

    let _: fn(&Frame) -> &str = Frame::source;
    let _: fn(&Frame, Timeout) -> Result<()> = Frame::wait;
}

fn shared_streams<Timeout: Into<Option<Duration>>>() {
    let _: fn(&str, Device) -> Result<SharedStream> = SharedStream::join;
    let _: fn(&SharedStream, &Stream, Timeout) -> Result<Block> = SharedStream::enter;
    let _: fn(&SharedStream, Timeout) -> Result<()> = SharedStream::synchronize;

    let _: fn(&Block) -> Stream = Block::stream;
    let _: fn(&Block) -> *mut c_void = Block::raw_stream;
    let _: fn(Block) -> Result<()> = Block::leave;
}

// The control checks this file by itself, where serde cannot be named.
#[cfg(test)]
implement!([Mode]: serde::Serialize + serde::de::DeserializeOwned);

#[cfg(feature = "cudarc")]
fn with_cudarc<T: Element, Any>() {
    use std::sync::Arc;

    use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut};
    use cudashare::CudarcSlice;

    implement!([Stream]: for<'a> TryFrom<&'a Arc<CudaStream>, Error = Error>);
    implement!([CudarcSlice<f32>]: Send + Sync + Unpin);
    let _: fn(CudaSlice<T>, &[i64]) -> Result<Tensor> = Tensor::from_cudarc::<T>;
    let _: fn(&Tensor, &Arc<CudaStream>) -> Result<CudarcSlice<T>> = Tensor::to_cudarc::<T>;
    let _: fn(&mut CudarcSlice<Any>) -> CudaViewMut<'_, Any> = CudarcSlice::as_view_mut;
    let _: fn(&CudarcSlice<Any>) -> &CudaSlice<Any> = Deref::deref;
}

#[cfg(feature = "tch")]
fn with_tch() {
    implement!([Tensor]: for<'a> TryFrom<&'a tch::Tensor, Error = Error>);
    implement!([tch::Tensor]: for<'a> TryFrom<&'a Tensor, Error = Error>);
    implement!([tch::Tensor]: for<'a> TryFrom<&'a Value, Error = Error>);
    implement!([tch::Tensor]: Shareable);
}
