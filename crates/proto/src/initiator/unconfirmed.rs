//! The bytes of a read that may have been fetched after their region was deregistered.
//!
//! What is sent without a copy is read late, so it may hold the memory's next contents. It is good once the target
//! confirms, after it has landed, that its region is still registered. If the read fails before that, it is zeroed.

use std::collections::BTreeSet;

use crate::RegionId;
use crate::slice::{MAX_SLICE_RANGES, Slice};
use crate::wire::Op;

/// A long read confirms as it goes, so that its failure never has much more than this to zero.
const CONFIRM_AFTER: u64 = 64 << 20;

#[derive(Debug, Default)]
pub(super) struct Unconfirmed {
    /// Those that have yet to be asked about.
    regions: BTreeSet<RegionId>,
    landed: Vec<Slice>,
    landed_bytes: u64,
    /// The slices that the confirmation under way will vouch for.
    asked: Vec<Slice>,
}

impl Unconfirmed {
    /// Some or all of a slice has landed.
    pub fn add(&mut self, slice: &Slice) {
        let mut last = None;
        for range in slice.ranges() {
            if last != Some(range.region) {
                self.regions.insert(range.region);
            }
            last = Some(range.region);
        }
        self.landed.push(slice.clone());
        self.landed_bytes += slice.bytes();
    }

    pub fn is_empty(&self) -> bool {
        self.landed.is_empty() && self.asked.is_empty()
    }

    pub fn has_request(&self) -> bool {
        !self.regions.is_empty()
    }

    /// Whether to ask now, while slices are still coming. Only one request is out at a time, so it must name them all.
    pub fn is_due(&self) -> bool {
        self.landed_bytes >= CONFIRM_AFTER && self.asked.is_empty() && self.regions.len() <= MAX_SLICE_RANGES
    }

    pub fn next_request(&mut self) -> Op {
        let regions = std::iter::from_fn(|| self.regions.pop_first()).take(MAX_SLICE_RANGES).collect();
        if self.regions.is_empty() {
            self.asked.append(&mut self.landed);
            self.landed_bytes = 0;
        }
        Op::Confirm(regions)
    }

    pub fn confirmed(&mut self) {
        self.asked.clear();
    }

    /// The request for these regions was lost with its lane.
    pub fn put_back(&mut self, regions: &[RegionId]) {
        self.regions.extend(regions);
        self.landed_bytes += self.asked.iter().map(Slice::bytes).sum::<u64>();
        self.landed.append(&mut self.asked);
    }

    /// Takes the slices that nothing has vouched for.
    pub fn take(&mut self) -> Vec<Slice> {
        self.landed.append(&mut self.asked);
        std::mem::take(&mut self.landed)
    }
}
