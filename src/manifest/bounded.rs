//! Decodes a list only up to a limit, so that a short message cannot claim much memory.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

struct AtMost<L, const N: usize>(PhantomData<L>);

impl<'de, L, const N: usize> Visitor<'de> for AtMost<L, N>
where
    L: Default + IntoIterator<Item: Deserialize<'de>> + Extend<L::Item>,
{
    type Value = L;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "at most {N} items")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<L, A::Error> {
        // postcard gives no length where it exceeds the bytes that are left.
        if items.size_hint().is_none_or(|count| count > N) {
            return Err(Error::custom("too many items"));
        }
        let mut list = L::default();
        while let Some(item) = items.next_element()? {
            list.extend([item]);
        }
        Ok(list)
    }
}

pub fn at_most<'de, D: Deserializer<'de>, L, const N: usize>(input: D) -> Result<L, D::Error>
where
    L: Default + IntoIterator<Item: Deserialize<'de>> + Extend<L::Item>,
{
    input.deserialize_seq(AtMost::<L, N>(PhantomData))
}
