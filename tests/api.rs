//! The Rust interface within one process, on the CPU. tests/native/test_native.py has it between processes.

use std::sync::Arc;
use std::time::Duration;

use cudashare::{
    Device, Kind, Layout, Mode, Reader, ReaderOptions, Result, SendOptions, ShareOptions, Tensor,
    Value, Writer, WriterOptions,
};

const PATIENCE: Duration = Duration::from_secs(10);

fn name(stem: &str) -> String {
    format!("{stem}-{}", std::process::id())
}

fn row(elements: &[i32]) -> Tensor {
    Tensor::from_slice(elements, &[elements.len() as i64], Device::Cpu).unwrap()
}

#[track_caller]
fn refuses<T>(result: Result<T>, kind: Kind, phrase: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.kind == kind && error.message.contains(phrase), "{error:?}");
}

#[test]
fn a_tree_arrives_as_it_was_and_its_leaves_still_share_memory() -> Result<()> {
    let x = row(&[1, 2, 3, 4]);
    let reversed = x.view(Layout::of::<i32>(&[2]).strided(&[-2]), 12)?;
    let scalars =
        [Value::None, true.into(), 0.5.into(), b"b"[..].into(), Value::BigInt(vec![1; 9])];
    let tree = Value::Dict(vec![
        ("tensors".into(), vec![x.clone().into(), reversed.into()].into()),
        (Value::Tuple(vec![1.into()]), Value::Tuple(scalars.into())),
    ]);
    let opened = cudashare::open(ShareOptions::new().copy(true).share(&tree)?)?;
    assert_eq!(format!("{opened:?}"), format!("{tree:?}"));
    let [whole, part] = opened.tensors().collect::<Vec<_>>()[..] else { panic!("{opened:?}") };
    assert_eq!(part.to_vec::<i32>()?, [4, 2]);
    whole.copy_from_slice(&[5, 6, 7, 8])?;
    assert_eq!((part.to_vec::<i32>()?, x.to_vec::<i32>()?), (vec![8, 6], vec![1, 2, 3, 4]));
    Ok(())
}

#[test]
fn the_last_view_ends_the_lease() -> Result<()> {
    let token = cudashare::share(&row(&[1, 2]))?;
    let view = cudashare::open(&token)?.into_tensor()?.view(Layout::of::<i32>(&[]), 4)?;
    assert!(cudashare::wait_opened(Some(&token), PATIENCE)?);
    assert!(!cudashare::wait_released(&token, Duration::from_millis(100))?);
    assert_eq!(view.to_vec::<i32>()?, [2]);
    drop(view);
    assert!(cudashare::wait_released(&token, PATIENCE)?);
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn a_wrapped_pointer_keeps_its_owner_until_its_last_view_is_gone() -> Result<()> {
    let (mut elements, mark) = (vec![1, 2], Arc::new(()));
    let (data, layout) = (elements.as_mut_ptr().cast(), Layout::of::<i32>(&[2]));
    // SAFETY: the owner keeps the vector's elements where they are.
    let x = unsafe { Tensor::from_host_pointer(data, layout, (elements, Arc::clone(&mark))) }?;
    let view = x.view(Layout::of::<u8>(&[1]), 4)?;
    drop(x);
    assert_eq!((Arc::strong_count(&mark), view.to_vec::<u8>()?), (2, vec![2]));
    drop(view);
    assert_eq!(Arc::strong_count(&mark), 1);
    Ok(())
}

#[test]
fn safe_calls_refuse_what_would_touch_the_wrong_memory() -> Result<()> {
    let (x, bad) = (row(&[1, 2]), Kind::InvalidArgument);
    refuses(x.view(Layout::of::<i32>(&[3]), 0), bad, "reaches bytes");
    refuses(x.view(Layout::of::<i32>(&[1]), -4), bad, "reaches bytes");
    refuses(x.view(Layout::of::<i32>(&[1]), i64::MAX - 3), bad, "overflows");
    refuses(x.view(Layout::of::<i32>(&[1]), 1), bad, "not aligned");
    refuses(x.view(Layout::of::<i32>(&[1]).strided(&[1, 1]), 0), bad, "does not match");
    refuses(x.to_vec::<i64>(), bad, "no elements of int64");
    refuses(x.copy_from_slice(&[1, 2, 3]), bad, "there are 3 elements");
    let expanded = x.view(Layout::of::<i32>(&[1 << 60]).strided(&[0]), 0)?;
    refuses(expanded.copy_from_slice(&[1]), bad, "not contiguous");
    refuses(expanded.to_vec::<i32>(), Kind::Resource, "no memory");
    let readonly = cudashare::open(ShareOptions::new().readonly(true).share(&x)?)?.into_tensor()?;
    refuses(readonly.copy_from_slice(&[3, 4]), bad, "read-only");
    refuses(Value::from(1).into_tensor(), bad, "is an int");
    let deep = (0..100).fold(Value::None, |inner, _| vec![inner].into());
    refuses(cudashare::share(&deep), Kind::NotShareable, "levels deep");
    Ok(())
}

#[test]
fn a_reader_follows_its_options() -> Result<()> {
    let (left, right) = (name("options/left"), name("options/right"));
    let writers = [WriterOptions::new().depth(2).open(&left)?, Writer::open(&right)?];
    let reader = ReaderOptions::new().mode(Mode::Latest).open([&left, &right])?;
    for (index, writer) in [0, 0, 0, 1].map(|index| (index, &writers[index])) {
        writer.send_with(&row(&[]), &SendOptions::new().meta(index as i64).timestamp_ns(7))?;
    }
    let batch = reader.gather(PATIENCE, None)?;
    let facts =
        batch.iter().map(|f| (f.source(), f.seq, f.dropped, f.meta.as_int(), f.timestamp_ns));
    assert!(facts.eq([(&*left, 2, 2, Some(0), 7), (&*right, 0, 0, Some(1), 7)]), "{batch:?}");
    refuses(reader.recv(Duration::ZERO), Kind::Timeout, "no frame");
    Ok(())
}

#[test]
fn a_dropped_loan_sends_nothing_and_a_dropped_writer_closes() -> Result<()> {
    let writer = Writer::open(&name("dropped"))?;
    let reader = Reader::open(&name("dropped"))?;
    drop(writer.loan(Layout::of::<u8>(&[1]), None)?);
    refuses(reader.recv(Duration::ZERO), Kind::Timeout, "no frame");
    drop(writer);
    refuses(reader.recv(PATIENCE), Kind::Closed, "has ended");
    Ok(())
}

#[test]
fn its_types_can_move_between_threads() {
    fn check<T: Send + Sync>() {}
    check::<(Value, Writer, Reader, cudashare::Frame, cudashare::SharedStream)>();
    check::<std::sync::Mutex<cudashare::Loan>>();
}

#[test]
#[cfg(feature = "tch")]
fn tch_tensors_share_memory_and_hold_the_lease() -> Result<()> {
    let x = row(&[1, 2, 3, 4]);
    let token = cudashare::share(&tch::Tensor::try_from(&x)?.view([2, 2]).tr())?;
    let y = tch::Tensor::try_from(&cudashare::open(&token)?)?;
    assert_eq!((y.data_ptr(), y.stride(), y.int64_value(&[0, 1])), (x.data_ptr(), vec![1, 2], 3));
    assert!(!cudashare::wait_released(&token, Duration::from_millis(100))?);
    drop(y);
    assert!(cudashare::wait_released(&token, PATIENCE)?);
    refuses(cudashare::share(&tch::Tensor::new()), Kind::NotShareable, "undefined");
    let reversed = x.view(Layout::of::<i32>(&[2]).strided(&[-1]), 4)?;
    refuses(tch::Tensor::try_from(&reversed), Kind::Unsupported, "negative strides");
    Ok(())
}

/// A reader takes a short way with frames like those that it has seen, so each of these comes often.
#[test]
fn frames_that_reuse_a_slot_each_keep_their_own_description() -> Result<()> {
    let writer = WriterOptions::new().depth(2).open(&name("repeats"))?;
    let reader = Reader::open(&name("repeats"))?;
    let latest = ReaderOptions::new().mode(Mode::Latest).open([name("repeats")])?;
    let layouts = [Layout::of::<i32>(&[2, 3]), Layout::of::<i32>(&[3, 2]), Layout::of::<u32>(&[6])];
    let metas = [Value::None, 1.into(), "long".repeat(200).into(), Value::None, "short".into()];
    for (seq, (layout, meta)) in (0..120).zip(layouts.iter().cycle().zip(metas.iter().cycle())) {
        let slot = writer.loan(layout.clone(), None)?;
        let sent = format!("{:?}", *slot);
        slot.view(Layout::of::<i64>(&[]), 16)?.copy_from_slice(&[seq])?;
        slot.send_with(&SendOptions::new().meta(meta.clone()).timestamp_ns(-seq))?;
        for (reader, dropped) in [(&reader, 0), (&latest, 1)].into_iter().take(1 + seq as usize % 2)
        {
            let frame = reader.recv(Duration::ZERO)?;
            assert_eq!((frame.seq as i64, frame.timestamp_ns, frame.dropped), (seq, -seq, dropped));
            assert_eq!(format!("{:?}", frame.meta), format!("{meta:?}"));
            let x = frame.data.into_tensor()?;
            assert_eq!(format!("{x:?}"), sent);
            assert_eq!(x.view(Layout::of::<i64>(&[]), 16)?.to_vec::<i64>()?, [seq]);
        }
    }
    Ok(())
}

#[test]
fn a_frame_like_an_earlier_one_is_still_held_and_counted() -> Result<()> {
    let writer = WriterOptions::new().depth(2).open(&name("held"))?;
    let reader = ReaderOptions::new().mode(Mode::Queue).open([name("held")])?;
    let send = |value: i32| {
        let slot = writer.loan(Layout::of::<i32>(&[]), None)?;
        slot.copy_from_slice(&[value]).and_then(|()| slot.send())
    };
    let pass = |value| send(value).and_then(|_| reader.recv(Duration::ZERO)?.data.into_tensor());
    // The control: the slot of a frame that is not held is used again.
    let first = pass(0)?.data_ptr();
    assert!(
        (1..20).map(|value| pass(value).unwrap().data_ptr()).filter(|&p| p == first).count() > 1
    );
    let held = [pass(20)?, pass(21)?];
    (22..40).try_for_each(|value| send(value).map(drop))?;
    assert_eq!([held[0].to_vec::<i32>()?, held[1].to_vec()?], [[20], [21]]);
    refuses(reader.recv(Duration::ZERO), Kind::TooManyHeld, "holds 2 frames");
    drop(held);
    assert_eq!(reader.recv(Duration::ZERO)?.dropped, 16);
    Ok(())
}

#[test]
fn a_writer_that_fails_or_panics_says_so_after_its_frames() -> Result<()> {
    type Ending = fn(Writer);
    let endings: [(Ending, _, _); 3] = [
        (|writer| writer.fail("the lens is off").unwrap(), Kind::PeerDied, "the lens is off"),
        (|_writer| panic!("on purpose"), Kind::PeerDied, "panic"),
        (drop, Kind::Closed, "has ended"),
    ];
    for (number, (end, kind, phrase)) in endings.into_iter().enumerate() {
        let channel = name(&format!("ending-{number}"));
        let writer = WriterOptions::new().open(&channel)?;
        let reader = ReaderOptions::new().open([channel])?;
        writer.send(&row(&[7]))?;
        assert_eq!(std::thread::spawn(move || end(writer)).join().is_err(), phrase == "panic");
        assert_eq!(reader.recv(PATIENCE)?.data.into_tensor()?.to_vec::<i32>()?, [7]);
        refuses(reader.recv(PATIENCE), kind, phrase);
    }
    Ok(())
}

#[test]
fn empty_cache_frees_an_idle_segment() -> Result<()> {
    // Far more than the other tests hold between them.
    const SIZE: usize = 1 << 30;
    drop(Tensor::empty(Layout::of::<u8>(&[SIZE as i64]), Device::Cpu)?);
    assert!(cudashare::stats()["segment_bytes"] >= SIZE);
    cudashare::empty_cache()?;
    assert!(cudashare::stats()["segment_bytes"] < SIZE);
    Ok(())
}
