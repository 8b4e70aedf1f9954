//! A bounded memory of evicted keys, and of how often each was used.

use std::collections::VecDeque;

use super::table::Table;

const MOST: usize = 1 << 22;

/// The bits of a ghost that hold its hits. The rest are its key's hash.
const HITS: u64 = 0xff << 56;

#[derive(Default)]
pub struct Ghosts {
    /// Oldest first.
    ring: VecDeque<u64>,
    /// The number of the oldest. Numbers wrap.
    first: u32,
    numbers: Table,
}

impl Ghosts {
    pub fn bytes(&self) -> usize {
        self.ring.capacity() * size_of::<u64>() + self.numbers.bytes()
    }

    /// Remembers a key, and forgets the oldest of those beyond `limit`.
    pub fn add(&mut self, hash: u64, hits: u8, limit: usize) {
        // Two at a time, so that a limit that has fallen is reached without a pause.
        for _ in 0..2 {
            if self.ring.len() >= limit.min(MOST)
                && let Some(oldest) = self.ring.pop_front()
            {
                self.numbers.remove(oldest, self.first);
                self.first = self.first.wrapping_add(1);
            }
        }
        self.numbers.insert(hash, self.first.wrapping_add(self.ring.len() as u32));
        self.ring.push_back(hash & !HITS | u64::from(hits) << 56);
    }

    /// Forgets a key, and returns its hits if it was known.
    pub fn take(&mut self, hash: u64) -> Option<u8> {
        let ghost = |number: u32| self.ring[number.wrapping_sub(self.first) as usize];
        let number = self.numbers.find(hash, |number| (ghost(number) ^ hash) & !HITS == 0)?;
        let hits = (ghost(number) >> 56) as u8;
        self.numbers.remove(hash, number);
        Some(hits)
    }
}
