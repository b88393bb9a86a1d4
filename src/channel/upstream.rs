//! The fence pages of the owners whose unfinished values a writer has sent on. With them a reader
//! sees that a frame is whole, even once the writer is gone or those owners are stopped.

use std::collections::VecDeque;

use crate::wire::PeerId;

/// Owners come and go. A reader asks for the page of one that is forgotten.
const MAX_OWNERS: usize = 64;

pub struct Upstream<T>(VecDeque<(PeerId, T)>);

impl<T> Default for Upstream<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Upstream<T> {
    /// Returns whether the owner is new.
    pub fn add(&mut self, owner: PeerId, page: T) -> bool {
        let is_new = self.get(owner).is_none();
        self.0.extend(is_new.then_some((owner, page)));
        self.0.drain(..self.0.len().saturating_sub(MAX_OWNERS));
        is_new
    }

    pub fn get(&self, owner: PeerId) -> Option<&T> {
        self.iter().find_map(|(known, page)| (*known == owner).then_some(page))
    }

    pub fn iter(&self) -> impl Iterator<Item = &(PeerId, T)> {
        self.0.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_owner_is_forgotten_and_a_known_one_keeps_its_page() {
        let (mut upstream, id) = (Upstream::default(), |number| PeerId([number as u8; 16]));
        assert!((0..=MAX_OWNERS).all(|number| upstream.add(id(number), number)));
        assert!(!upstream.add(id(1), 99));
        assert_eq!(
            [0, 1, MAX_OWNERS].map(|n| upstream.get(id(n)).copied()),
            [None, Some(1), Some(MAX_OWNERS)]
        );
    }
}
