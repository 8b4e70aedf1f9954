//! A bounded memory of evicted keys, and of how each was used.

use std::collections::VecDeque;

use crate::directory::table::Table;

const MOST: usize = 1 << 22;

#[derive(Clone, Copy)]
pub struct Ghost {
    pub hash: u64,
    pub used_at: u64,
    /// Zero once its next use has been counted.
    pub weight: f32,
    pub hits: u8,
}

#[derive(Default)]
pub struct Ghosts {
    /// Oldest first.
    ring: VecDeque<Ghost>,
    /// The number of the oldest. Numbers wrap.
    first: u32,
    numbers: Table,
}

impl Ghosts {
    pub fn bytes(&self) -> usize {
        self.ring.capacity() * size_of::<Ghost>() + self.numbers.bytes()
    }

    /// Remembers a key, and forgets the oldest of those beyond `limit`.
    pub fn add(&mut self, ghost: Ghost, limit: usize) {
        // Two at a time, so that a limit that has fallen is reached without a pause.
        for _ in 0..2 {
            if self.ring.len() >= limit.min(MOST)
                && let Some(oldest) = self.ring.pop_front()
            {
                self.numbers.remove(oldest.hash, self.first);
                self.first = self.first.wrapping_add(1);
            }
        }
        self.numbers.insert(ghost.hash, self.first.wrapping_add(self.ring.len() as u32));
        self.ring.push_back(ghost);
    }

    pub fn find(&mut self, hash: u64) -> Option<&mut Ghost> {
        let place = self.place(self.number(hash)?);
        self.ring.get_mut(place)
    }

    /// Forgets a key, and returns what was known of it.
    pub fn take(&mut self, hash: u64) -> Option<Ghost> {
        let number = self.number(hash)?;
        self.numbers.remove(hash, number);
        Some(self.ring[self.place(number)])
    }

    fn number(&self, hash: u64) -> Option<u32> {
        self.numbers.find(hash, |number| self.ring[self.place(number)].hash == hash)
    }

    fn place(&self, number: u32) -> usize {
        number.wrapping_sub(self.first) as usize
    }
}
