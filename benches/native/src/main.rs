//! One end of a ping-pong with 1 KB frames, for benches/native.py.
//!
//! `latency METHOD NAME SIDE COUNT` prints two numbers of nanoseconds for each frame that it gets:
//! from the other end's commit until it holds the frame, and half of the whole round trip.

mod steps;

use std::error::Error;
use std::hint::spin_loop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cudashare::{Layout, ReaderOptions, Writer};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::time::{ClockId, clock_gettime};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The first word of a frame is the time of its commit.
const WORDS: usize = 128;

struct End {
    name: String,
    /// Side 0 serves first.
    side: usize,
    count: usize,
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl End {
    /// The names of what it sends on, and of what it receives on.
    fn names(&self) -> [String; 2] {
        [self.side, 1 - self.side].map(|side| format!("{}-{side}", self.name))
    }

    /// `receive` returns when the frame was held, and the time in it.
    fn play(
        &self,
        mut send: impl FnMut() -> Result<()>,
        mut receive: impl FnMut() -> Result<(u64, u64)>,
    ) -> Result<()> {
        let mut times = vec![(1, 1); self.count];
        for time in &mut times {
            if self.side == 0 {
                send()?;
            }
            *time = receive()?;
            if self.side == 1 {
                send()?;
            }
        }
        for ((before, _), (held, sent)) in times.iter().zip(&times[1..]) {
            println!("{} {}", held - sent, (held - before) / 2);
        }
        Ok(())
    }

    /// A word each way in a shared page, which no library can beat.
    fn bare(&self) -> Result<()> {
        let path = std::env::temp_dir().join(&self.name);
        let mut options = std::fs::File::options();
        let file = options.read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(4096)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, has that size, and is never unmapped.
        let page: &[AtomicU64; 512] = unsafe {
            &*mmap(std::ptr::null_mut(), 4096, access, MapFlags::SHARED, file, 0)?.cast()
        };
        let (ours, theirs, mut last) = (&page[self.side * 256], &page[256 - self.side * 256], 0);
        let send = || {
            // Relaxed: the word is all that is sent.
            ours.store(now(), Ordering::Relaxed);
            Ok(())
        };
        self.play(send, || {
            while theirs.load(Ordering::Relaxed) == last {
                spin_loop();
            }
            last = theirs.load(Ordering::Relaxed);
            Ok((now(), last))
        })
    }

    fn cudashare(&self) -> Result<()> {
        let [ours, theirs] = self.names();
        let (writer, layout) = (Writer::open(&ours)?, Layout::of::<u64>(&[WORDS as i64]));
        let reader = ReaderOptions::new().spin(Duration::MAX).open([theirs])?;
        writer.wait_for_readers(1, Duration::from_secs(10))?;
        let send = || {
            let (slot, time) = (writer.loan(layout.clone(), None)?, now());
            // SAFETY: the slot is ours until it is sent.
            unsafe { slot.data_ptr().cast::<u64>().write(time) };
            slot.send()?;
            steps::note("sent", time);
            Ok(())
        };
        let played = self.play(send, || {
            let (frame, time) = (reader.recv(None)?.data.into_tensor()?, now());
            steps::note("held", time);
            // SAFETY: a frame that is held is not overwritten.
            Ok((time, unsafe { frame.data_ptr().cast::<u64>().read() }))
        });
        steps::print();
        played
    }

    #[cfg(feature = "iceoryx2")]
    fn iceoryx2(&self) -> Result<()> {
        use iceoryx2::prelude::{LogLevel, NodeBuilder, ipc, set_log_level};

        set_log_level(LogLevel::Error);
        let node = NodeBuilder::new().create::<ipc::Service>()?;
        let [ours, theirs] = self.names().map(|name| -> Result<_> {
            let builder = node.service_builder(&name.as_str().try_into()?);
            Ok(builder.publish_subscribe::<[u64; WORDS]>().open_or_create()?)
        });
        let (ours, theirs) = (ours?, theirs?);
        let (publisher, subscriber) =
            (ours.publisher_builder().create()?, theirs.subscriber_builder().create()?);
        while iceoryx2::prelude::PortFactory::dynamic_config(&ours).number_of_subscribers() == 0 {
            std::thread::yield_now();
        }
        let send = || {
            let mut slot = publisher.loan_uninit()?;
            // SAFETY: the slot is ours until it is sent, and only the word written here is read.
            let slot = unsafe {
                slot.payload_mut().as_mut_ptr().cast::<u64>().write(now());
                slot.assume_init()
            };
            Ok(slot.send().map(drop)?)
        };
        self.play(send, || {
            loop {
                match subscriber.receive()? {
                    Some(frame) => return Ok((now(), frame[0])),
                    None => spin_loop(),
                }
            }
        })
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let usage = "usage: latency bare|cudashare|iceoryx2 NAME 0|1 COUNT";
    let [method, name, side, count] = &arguments[..] else { return Err(usage.into()) };
    let end = End { name: name.clone(), side: usize::from(side != "0"), count: count.parse()? };
    match method.as_str() {
        "bare" => end.bare(),
        "cudashare" => end.cudashare(),
        #[cfg(feature = "iceoryx2")]
        "iceoryx2" => end.iceoryx2(),
        _ => Err(usage.into()),
    }
}
