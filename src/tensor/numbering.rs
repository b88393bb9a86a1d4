//! Numbers distinct keys in the order in which they first appear.

use std::collections::BTreeMap;

/// The first key needs no allocation, since most values are one tensor.
pub struct Numbering<K> {
    first: Option<K>,
    others: BTreeMap<K, u32>,
}

impl<K> Default for Numbering<K> {
    fn default() -> Self {
        Self { first: None, others: BTreeMap::new() }
    }
}

impl<K: Ord + Copy> Numbering<K> {
    /// The key's number. `new` runs if the key has not appeared before.
    pub fn number(&mut self, key: K, new: impl FnOnce()) -> u32 {
        let (number, is_new) = match self.first {
            None => (0, self.first.replace(key).is_none()),
            Some(first) if first == key => (0, false),
            Some(_) => {
                let next = self.others.len() as u32 + 1;
                let number = *self.others.entry(key).or_insert(next);
                (number, number == next)
            }
        };
        if is_new {
            new();
        }
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_numbered_as_they_first_appear() {
        let (mut numbering, mut new) = (Numbering::default(), String::new());
        let numbers: Vec<_> =
            "ccacbab".chars().map(|key| numbering.number(key, || new.push(key))).collect();
        assert_eq!((&numbers[..], &new[..]), (&[0, 0, 1, 0, 2, 1, 2][..], "cab"));
    }
}
