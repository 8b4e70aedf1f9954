//! Zeroing what a failed read has left in its destination.

use polyrail_proto::slice::{Range, Slice};

use crate::memory::copy::Span;
use crate::memory::{Medium, Move, Table, carry};

/// How much is copied from the one buffer of zeroes at a time.
const ZEROES: usize = 256 << 10;

/// Zeroes the local ends of slices whose transfer has not ended yet.
pub(super) fn zero_destinations(table: &Table, slices: &[Slice]) {
    let zeroes = vec![0; ZEROES];
    let from = Span::of(&zeroes).address;
    for slice in slices {
        let ranges: Vec<Range> = slice.ranges().collect();
        for run in ranges.chunk_by(|a, b| a.local_region == b.local_region) {
            let Ok(memory) = table.get(run[0].local_region) else { continue };
            let mut moves = Vec::new();
            for range in run {
                let mut rest = Span { address: range.local as usize, len: range.len as usize };
                while rest.len > 0 {
                    let part = rest.split_front(ZEROES);
                    moves.push(Move { to: part.address, from, len: part.len });
                }
            }
            // SAFETY: the ranges were checked as a read's destination, and stay valid until that transfer ends.
            if let Err(error) = unsafe { carry(memory.backing.medium, Medium::Host, &moves) } {
                log::warn!("cannot zero what a failed read left in local region {}: {error}", memory.id);
            }
        }
    }
}
