//! `peer cudarc|tch` obeys the orders of test_native.py, like peer.c, with either library.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};
use cudashare::{
    Device, Kind, Layout, OpenOptions, Reader, ShareOptions, SharedStream, Stream, Tensor, Writer,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SIZE: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(10);

/// What touches the memory. Each call converts the tensor anew.
trait Library {
    fn stream(&self) -> Result<Stream>;
    fn make(&self, byte: u8) -> Result<Tensor>;
    fn peek(&self, x: &Tensor) -> Result<u8>;
    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()>;
}

impl Library for Arc<CudaStream> {
    fn stream(&self) -> Result<Stream> {
        Ok(self.try_into()?)
    }

    fn make(&self, byte: u8) -> Result<Tensor> {
        let theirs = Tensor::from_cudarc(self.clone_htod(&[byte; SIZE])?, &[SIZE as i64])?;
        // Their memory can be shared only as a copy, which is then ours to share in place.
        let copy =
            cudashare::open(ShareOptions::new().copy(true).share(&theirs)?)?.into_tensor()?;
        let ours =
            Tensor::empty_on(Layout::of::<u8>(copy.shape()), copy.device(), theirs.stream())?;
        self.copy(&ours, &copy).map(|()| ours)
    }

    fn peek(&self, x: &Tensor) -> Result<u8> {
        let bytes = self.clone_dtoh(&*x.to_cudarc::<u8>(self)?)?;
        self.synchronize()?;
        Ok(bytes[0])
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        let (mut to, from) = (to.to_cudarc::<u8>(self)?, from.to_cudarc::<u8>(self)?);
        Ok(self.memcpy_dtod(&*from, &mut to.as_view_mut())?)
    }
}

struct Tch;

impl Library for Tch {
    fn stream(&self) -> Result<Stream> {
        Ok(Stream::torch())
    }

    fn make(&self, byte: u8) -> Result<Tensor> {
        Ok((&tch::Tensor::from_slice(&[byte; SIZE]).to(tch::Device::Cuda(0))).try_into()?)
    }

    fn peek(&self, x: &Tensor) -> Result<u8> {
        Ok(tch::Tensor::try_from(x)?.to(tch::Device::Cpu).int64_value(&[0]) as u8)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<()> {
        Ok(tch::Tensor::try_from(to)?.f_copy_(&from.try_into()?)?)
    }
}

fn open_with(order: &str, source: &str, stream: &Stream) -> Result<Option<Tensor>> {
    let options = OpenOptions::new().stream(stream);
    let options = if order == "strict" { options.copy(false) } else { options.device(Device::Cpu) };
    let opened = match options.open(source) {
        Err(error) if error.kind == Kind::NotShareable => None,
        other => Some(other?.into_tensor()?),
    };
    match opened.as_ref().map(Tensor::device) {
        None => print!("refused"),
        Some(Device::Cpu) => print!("cpu"),
        Some(_) => {}
    }
    Ok(opened)
}

fn obey(library: &dyn Library) -> Result<()> {
    let (stream, mut tensors) = (library.stream()?, BTreeMap::<String, Tensor>::new());
    let (mut reader, mut writer, mut block) = (None, None, None);
    for line in std::io::stdin().lines() {
        let line = line?;
        let [order, name, word] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let made = match order {
            "make" => Some(library.make(word.parse()?)?),
            "open" => Some(OpenOptions::new().stream(&stream).open(word)?.into_tensor()?),
            "strict" | "tocpu" => open_with(order, word, &stream)?,
            "recv" => {
                let reader = reader.get_or_insert_with(|| Reader::open(word).expect(word));
                Some(reader.recv_on(PATIENCE, &stream)?.data.into_tensor()?)
            }
            _ => None,
        };
        tensors.extend(made.map(|tensor| (name.into(), tensor)));
        // Tch's current stream is the block's already, and cudarc cannot adopt that stream.
        let inside = block.as_ref().map(cudashare::Block::stream).filter(|_| word == "raw");
        match (order, inside) {
            ("share", _) => print!("{}", cudashare::share(&tensors[name])?),
            ("info", _) => {
                let it = tensors[name].info()?;
                let texts = [it.reason, it.route.as_deref(), it.name.as_deref()];
                let texts = texts.map(Option::unwrap_or_default).join("|");
                print!("{}|{texts}|{}", u8::from(it.copied), it.version.unwrap_or(0));
            }
            ("send", _) => {
                let writer = writer.get_or_insert_with(|| Writer::open(word).expect(word));
                writer.send(&tensors[name])?;
            }
            ("peek", Some(inside)) => print!("{}", tensors[name].on(&inside)?.to_vec::<u8>()?[0]),
            ("peek", None) => print!("{}", library.peek(&tensors[name])?),
            ("copy", _) => library.copy(&tensors[name], &tensors[word])?,
            ("drop", _) => drop(tensors.remove(name)),
            ("enter", _) => {
                block = Some(SharedStream::join(word, Device::Cuda(0))?.enter(&stream, PATIENCE)?)
            }
            ("leave", _) => block.take().expect("it is in a block").leave()?,
            _ => {}
        }
        println!();
    }
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("tch") => obey(&Tch),
        _ => obey(&CudaContext::new(0)?.new_stream()?),
    }
}
