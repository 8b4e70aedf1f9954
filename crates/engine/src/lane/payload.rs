//! The bytes of one slice, in this process's memory.

use std::io;
use std::sync::Arc;

use polyrail_proto::RegionId;
use polyrail_proto::slice::Slice;
use polyrail_proto::wire::{Extent, Reply, Rights, Status};

use super::stage::{Stage, Way};
use crate::gpu::Gpu;
use crate::memory::copy::Span;
use crate::memory::{Memory, Move, Table, guard, status_of};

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
    stage: Stage,
    /// Why its memory must not be touched. The rest of it is then padded or discarded, to keep the stream in step.
    pub failure: Option<Reply>,
}

impl Payload {
    pub fn clear(&mut self) {
        self.spans.clear();
        self.regions.clear();
        self.stage.clear();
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

    /// If not, it must be staged before its spans are touched.
    pub fn is_in_host_memory(&self) -> bool {
        self.regions.iter().all(|(memory, _)| memory.backing.medium.is_host())
    }

    /// Loads its files' and GPUs' bytes into host memory.
    pub fn stage_to_send(&mut self) {
        self.stage(Way::Out);
        self.carry();
    }

    /// Makes room in host memory for its files' and GPUs' bytes, if it has any. Finishing stores them.
    pub fn stage_to_receive(&mut self) {
        if self.stage.way.is_none() && self.failure.is_none() && !self.is_in_host_memory() {
            self.stage(Way::In);
        }
    }

    fn stage(&mut self, way: Way) {
        if let Err(error) = self.stage.replace(way, &self.regions, &mut self.spans) {
            self.fail_in_medium(self.regions[0].0.id, &error);
        }
    }

    fn carry(&mut self) {
        // SAFETY: `pinned` keeps the regions registered.
        if let Some(Err((region, error))) = self.pinned(|this| unsafe { this.stage.carry() }) {
            self.fail_in_medium(region, &error);
        }
    }

    /// Fills it straight from a peer's GPU memory, if it is all on one GPU and `locate` has an address there for each
    /// span. Returns whether it did, or failed trying.
    pub fn fill_from_gpu(&mut self, locate: impl FnOnce(&'static Gpu, &[Span]) -> Option<Vec<usize>>) -> bool {
        let Some((first, _)) = self.regions.first().filter(|_| self.failure.is_none()) else { return false };
        let (medium, region) = (first.backing.medium, first.id);
        let is_one_medium = |_: &&Gpu| self.regions.iter().all(|(memory, _)| memory.backing.medium == medium);
        let Some(gpu) = medium.gpu().filter(is_one_medium) else { return false };
        let Some(sources) = locate(gpu, &self.spans) else { return false };
        let moves = self.spans.iter().zip(sources).map(|(span, from)| Move { to: span.address, from, len: span.len });
        let moves: Vec<_> = moves.filter(|it| it.len > 0).collect();
        // SAFETY: `pinned` keeps the destinations registered, and the channel keeps the sources mapped.
        if let Some(Err(error)) = self.pinned(|_| unsafe { gpu.copy(&moves) }) {
            self.fail_in_medium(region, &error);
        }
        true
    }

    fn fail_in_medium(&mut self, region: RegionId, error: &io::Error) {
        log::warn!("a transfer failed on region {region}: {error}");
        let refusal = Reply::refusal(status_of(error), if self.guarded { region } else { 0 });
        self.failure = Some(Reply { touched: true, ..refusal });
    }

    /// Whether a peer has asked for it, and some of its pages cannot be read.
    pub fn is_unreadable_for_peer(&self) -> bool {
        self.guarded
            && self.by_region().any(|(memory, spans)| {
                // SAFETY: the spans are the region's, which is host memory and pinned.
                memory.backing.medium.is_host() && memory.pin().is_some_and(|_pin| !unsafe { guard::can_read(spans) })
            })
    }

    /// Its spans, grouped by region. Only meaningful before any has been used.
    pub fn by_region(&self) -> impl Iterator<Item = (&Arc<Memory>, &[Span])> {
        let mut start = 0;
        self.regions.iter().map(move |(memory, end)| (memory, &self.spans[std::mem::replace(&mut start, *end)..*end]))
    }

    /// Calls `touch` with the spans that are left, while they cannot be revoked. `None` if they must not be touched.
    pub fn access<R>(&mut self, touch: impl FnOnce(&[Span]) -> R) -> Option<R> {
        self.pinned(|this| touch(&this.spans[this.next..]))
    }

    fn pinned<R>(&mut self, touch: impl FnOnce(&Self) -> R) -> Option<R> {
        if self.failure.is_some() {
            return None;
        }
        let guarded = self.regions.iter().filter(|_| self.guarded);
        let mut pins = guarded.map(|(memory, _)| memory.pin().ok_or(memory.id));
        // The first is apart so that the usual single region costs no allocation.
        let pinned = pins.next().transpose().and_then(|first| Ok((first, pins.collect::<Result<Vec<_>, _>>()?)));
        let touched = pinned.map(|_pins| touch(self));
        touched.inspect_err(|region| self.fail(Status::Stale, *region)).ok()
    }

    /// The next span, or one after it, is unmapped or protected. Part of it may have been stored.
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
        if self.stage.way == Some(Way::In) {
            self.carry();
        }
        let reply = self.failure.unwrap_or_default();
        self.clear();
        reply
    }
}
