//! The bytes of one slice, in this process's memory.

use std::sync::Arc;

use polyrail_proto::RegionId;
use polyrail_proto::slice::Slice;
use polyrail_proto::wire::{Extent, Reply, Rights, Status};

use crate::memory::copy::Span;
use crate::memory::{Memory, Table};

/// A slice's spans, and how far they have been sent or filled. A lane reuses one for each direction.
#[derive(Default)]
pub(crate) struct Payload {
    spans: Vec<Span>,
    next: usize,
    total: usize,
    left: usize,
    /// Each run of spans in one region, with the index that it ends at.
    regions: Vec<(Arc<Memory>, usize)>,
    /// A peer asked for it, so each access must pin its regions. Our own transfers end before theirs are released.
    guarded: bool,
    /// Why its memory must not be touched. The rest of it is then padded or discarded, to keep the stream in step.
    pub failure: Option<Reply>,
}

impl Payload {
    pub fn clear(&mut self) {
        self.spans.clear();
        self.regions.clear();
        (self.next, self.total, self.left, self.guarded, self.failure) = (0, 0, 0, false, None);
    }

    /// Starts a payload that is only to be discarded.
    pub fn skip(&mut self, bytes: usize, reply: Reply) {
        self.clear();
        (self.total, self.left, self.failure) = (bytes, bytes, Some(reply));
    }

    /// Starts on our end of one of our own slices.
    pub fn of_slice(&mut self, table: &Table, slice: &Slice) {
        self.clear();
        for range in slice.ranges() {
            let span = Span { address: range.local as usize, len: range.len as usize };
            if let Err(status) = self.push(table, range.local_region, |_| Ok(span)) {
                return self.skip(slice.bytes() as usize, Reply::refusal(status, 0));
            }
        }
    }

    /// Starts on what a peer asks for. All of it is checked before any of it is touched.
    pub fn of_extents(&mut self, table: &Table, extents: &[Extent], wanted: Rights) {
        self.clear();
        self.guarded = true;
        for extent in extents {
            let (region, offset, len) = (extent.region.get(), extent.offset.get(), extent.len.get());
            let locate =
                |memory: &Memory| Ok(Span { address: memory.locate(offset, len.into(), wanted)?, len: len as usize });
            if let Err(status) = self.push(table, region, locate) {
                let bytes = extents.iter().map(|extent| extent.len.get() as usize).sum();
                return self.skip(bytes, Reply::refusal(status, region));
            }
        }
    }

    #[inline]
    fn push(
        &mut self,
        table: &Table,
        region: RegionId,
        locate: impl FnOnce(&Memory) -> Result<Span, Status>,
    ) -> Result<(), Status> {
        if self.regions.last().is_none_or(|(memory, _)| memory.id != region) {
            self.regions.push((table.get(region)?, 0));
        }
        let last = self.regions.len() - 1;
        let span = locate(&self.regions[last].0)?;
        self.spans.push(span);
        self.regions[last].1 = self.spans.len();
        self.total += span.len;
        self.left += span.len;
        Ok(())
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn left(&self) -> usize {
        self.left
    }

    pub fn span_count(&self) -> usize {
        self.spans.len()
    }

    pub fn mean_span(&self) -> usize {
        self.total / self.spans.len().max(1)
    }

    pub fn is_fragile(&self) -> bool {
        self.regions.iter().any(|(memory, _)| memory.backing.fragile)
    }

    /// Its spans, grouped by region. Only meaningful before any has been used.
    pub fn by_region(&self) -> impl Iterator<Item = (&Arc<Memory>, &[Span])> {
        let mut start = 0;
        self.regions.iter().map(move |(memory, end)| (memory, &self.spans[std::mem::replace(&mut start, *end)..*end]))
    }

    /// Calls `touch` with the spans that are left, while they cannot be revoked. `None` if they must not be touched.
    pub fn access<R>(&mut self, touch: impl FnOnce(&[Span]) -> R) -> Option<R> {
        if self.failure.is_some() {
            return None;
        }
        let guarded = self.regions.iter().filter(|_| self.guarded);
        let mut pins = guarded.map(|(memory, _)| memory.pin().ok_or(memory.id));
        // The first is apart so that the usual single region costs no allocation.
        let pinned = pins.next().transpose().and_then(|first| Ok((first, pins.collect::<Result<Vec<_>, _>>()?)));
        let touched = pinned.map(|_pins| touch(&self.spans[self.next..]));
        touched.inspect_err(|region| self.fail(Status::Stale, *region)).ok()
    }

    /// The kernel could not touch the next span. It may have stored part of it.
    pub fn fault(&mut self) {
        let at = self.regions.iter().find(|(_, end)| *end > self.next).filter(|_| self.guarded);
        self.failure =
            Some(Reply { touched: true, ..Reply::refusal(Status::Fault, at.map_or(0, |(memory, _)| memory.id)) });
    }

    fn fail(&mut self, status: Status, region: RegionId) {
        self.failure = Some(Reply { touched: self.left < self.total, ..Reply::refusal(status, region) });
    }

    pub fn advance(&mut self, mut bytes: usize) {
        self.left -= bytes;
        while let Some(span) = self.spans.get_mut(self.next).filter(|_| bytes > 0) {
            bytes -= span.split_front(bytes).len;
            self.next += usize::from(span.len == 0);
        }
    }

    /// Ends it, and says how it went.
    pub fn finish(&mut self) -> Reply {
        let reply = self.failure.unwrap_or_default();
        self.clear();
        reply
    }
}
