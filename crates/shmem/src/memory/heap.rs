//! Carving up the symmetric heap. Every PE makes the same calls, so each finds the same offsets by itself.
//!
//! The allocator's own state is kept outside the heap, where a stray put cannot spoil it.

use std::collections::{BTreeMap, BTreeSet};

const GRAIN: usize = 16;
const CACHE_LINE: usize = 64;

pub struct Heap {
    len: usize,
    /// Lengths by offset.
    blocks: BTreeMap<usize, usize>,
    /// The gaps below the last block, as (length, offset).
    gaps: BTreeSet<(usize, usize)>,
    /// Where the last block ends.
    top: usize,
    /// The heap is still zero beyond this.
    pub high_water: usize,
}

impl Heap {
    /// Every PE's heap of `len` bytes begins at a multiple of this, which costs as much in unused addresses.
    pub fn alignment(len: usize) -> usize {
        (len / 8).next_power_of_two().clamp(2 << 20, 1 << 30)
    }

    pub fn new(len: usize, is_zeroed: bool) -> Self {
        Self {
            len,
            blocks: BTreeMap::new(),
            gaps: BTreeSet::new(),
            top: 0,
            high_water: if is_zeroed { 0 } else { len },
        }
    }

    /// Takes the smallest gap that fits. `alignment` must be a power of two.
    pub fn allocate(&mut self, len: usize, alignment: usize) -> Option<usize> {
        let len = len.checked_next_multiple_of(GRAIN).filter(|_| alignment <= Self::alignment(self.len))?;
        let alignment = alignment.max(if len >= CACHE_LINE { CACHE_LINE } else { GRAIN });
        let fit = |&(room, start): &(usize, usize)| {
            let offset = start.next_multiple_of(alignment);
            (offset.checked_add(len)? <= start + room).then_some((start, start + room, offset))
        };
        let in_a_gap = || {
            self.gaps.last().filter(|(room, _)| *room >= len).and_then(|_| self.gaps.range((len, 0)..).find_map(fit))
        };
        let (start, end, offset) = in_a_gap().or_else(|| fit(&(self.len - self.top, self.top)))?;
        self.take(start, end, offset, len);
        Some(offset)
    }

    /// The length of the block that begins at `offset`, if one does.
    pub fn block_len(&self, offset: usize) -> Option<usize> {
        self.blocks.get(&offset).copied()
    }

    /// Frees a block, and returns the free range that it is now part of.
    pub fn free(&mut self, offset: usize) -> (usize, usize) {
        let after = offset + self.blocks.remove(&offset).expect("the caller has found the block");
        let before =
            if after == self.top { self.blocks.last_key_value() } else { self.blocks.range(..offset).next_back() };
        let start = before.map_or(0, |(before, len)| before + len);
        if start < offset {
            self.gaps.remove(&(offset - start, start));
        }
        let Some((&end, _)) = (after < self.top).then(|| self.blocks.range(after..).next()).flatten() else {
            self.top = start;
            return (start, self.len);
        };
        self.gaps.remove(&(end - after, after));
        self.gaps.insert((end - start, start));
        (start, end)
    }

    /// Gives a block a new length, in place if there is room. It stays as it is if there is none anywhere.
    pub fn resize(&mut self, offset: usize, len: usize) -> Option<usize> {
        let (old_len, len) = (self.block_len(offset)?, len.checked_next_multiple_of(GRAIN)?);
        let (start, end) = self.free(offset);
        if len <= end - offset {
            self.take(start, end, offset, len);
            return Some(offset);
        }
        self.allocate(len, 1).or_else(|| {
            self.take(start, end, offset, old_len);
            None
        })
    }

    /// Makes a block within the free range from `start` to `end`.
    fn take(&mut self, start: usize, end: usize, offset: usize, len: usize) {
        if start == self.top {
            self.top = offset + len;
            self.high_water = self.high_water.max(self.top);
        } else {
            self.gaps.remove(&(end - start, start));
            self.note_gap(offset + len, end);
        }
        self.note_gap(start, offset);
        self.blocks.insert(offset, len);
    }

    fn note_gap(&mut self, start: usize, end: usize) {
        if start < end {
            self.gaps.insert((end - start, start));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_room_comes_back() {
        const LEN: usize = 1 << 16;
        let mut random = fastrand::Rng::with_seed(7);
        let (mut heap, mut live, mut refused) = (Heap::new(LEN, true), Vec::<(usize, usize)>::new(), 0);
        for _ in 0..20_000 {
            let (len, alignment) = (random.usize(1..6000), 1 << random.usize(0..11));
            let old = (!live.is_empty() && random.bool()).then(|| live.swap_remove(random.usize(..live.len())));
            let new = match old {
                None => heap.allocate(len, alignment).inspect(|offset| assert_eq!(offset % alignment, 0)),
                Some((offset, _)) if random.bool() => heap.resize(offset, len),
                Some((offset, _)) => {
                    heap.free(offset);
                    continue;
                }
            };
            refused += usize::from(new.is_none());
            live.extend(new.map(|offset| (offset, len)).or(old));
            live.sort_unstable();
            assert!(live.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
            assert!(live.last().is_none_or(|(offset, len)| offset + len <= heap.high_water.min(LEN)));
        }
        assert!(refused > 0);
        live.iter().for_each(|(offset, _)| _ = heap.free(*offset));
        assert_eq!((heap.allocate(usize::MAX, 1), heap.allocate(LEN + 1, 1)), (None, None));
        assert_eq!((heap.allocate(LEN, 1), heap.gaps.len()), (Some(0), 0));
    }
}
