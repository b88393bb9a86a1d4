//! Encoding and decoding that fail, and do not abort, where memory runs out.

use std::cell::Cell;

use postcard::ser_flavors::Flavor;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::Result;
use crate::os::room;

thread_local! {
    /// What a decoder could not allocate. postcard's errors have no room for a cause.
    static LACKING: Cell<Option<usize>> = const { Cell::new(None) };
}

/// It allocates nothing, since what was decoded so far may have taken all that there was.
pub(super) fn lacks<E: de::Error>(bytes: usize) -> E {
    LACKING.set(Some(bytes));
    E::custom("out of memory")
}

/// `None` if the bytes are garbled, or past a limit.
#[inline]
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<Option<T>> {
    LACKING.set(None);
    let value = postcard::from_bytes(bytes).ok();
    // An appended field may have been the one to lack it.
    LACKING.take().map_or(Ok(value), |bytes| Err(room::shortage(bytes)))
}

pub(super) fn bytes<'de, D: Deserializer<'de>>(input: D) -> Result<Box<[u8]>, D::Error> {
    let (bytes, mut copy) = (<&[u8]>::deserialize(input)?, Vec::new());
    copy.try_reserve_exact(bytes.len()).map_err(|_| lacks::<D::Error>(bytes.len()))?;
    copy.extend_from_slice(bytes);
    Ok(copy.into())
}

pub(super) fn text<'de, D: Deserializer<'de>>(input: D) -> Result<Box<str>, D::Error> {
    String::from_utf8(bytes(input)?.into()).map(Box::from).map_err(de::Error::custom)
}

struct Output<'a>(&'a mut Vec<u8>);

impl Flavor for Output<'_> {
    type Output = ();

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.try_reserve(bytes.len()).map_err(|_| postcard::Error::SerializeBufferFull)?;
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

#[inline]
pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    if postcard::serialize_with_flavor(value, Output(&mut bytes)).is_ok() {
        return Ok(bytes);
    }
    // Growth by doubling asks for up to twice what is needed.
    drop(bytes);
    let size = postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default());
    let bytes = room::list(size.expect("any value has a size"))?;
    Ok(postcard::to_extend(value, bytes).expect("it has room"))
}

/// A last field that an earlier release does not send.
pub fn appended<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(input).unwrap_or_default())
}
