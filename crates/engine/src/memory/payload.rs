//! The bytes of one slice, in this process's memory.

use std::io;
use std::sync::Arc;

use polyrail_proto::RegionId;
use polyrail_proto::slice::Slice;
use polyrail_proto::wire::{Extent, Reply, Rights, Status};

use super::gpu::ipc::PeerRegion;
use super::guard;
use super::medium::{DeviceId, status_of};
use super::registered::Memory;
use super::span::{Move, Span};
use super::staging_buffer::{Direction, StagingBuffer};
use super::table::Table;

/// A slice's spans, and how far they have been sent or filled. A lane reuses them.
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
    staged: StagingBuffer,
    /// For each span, the region of a neighbour's GPU that it is to be copied from, and the offset there.
    gpu_sources: Vec<(Arc<PeerRegion>, usize)>,
    /// Why its memory must not be touched. The rest of it is then padded or discarded, to keep the stream in step.
    pub failure: Option<Reply>,
}

impl Payload {
    pub fn clear(&mut self) {
        self.spans.clear();
        self.regions.clear();
        self.staged.clear();
        self.gpu_sources.clear();
        self.next = 0;
        self.total = 0;
        self.left = 0;
        self.guarded = false;
        self.failure = None;
    }

    /// Starts a payload that is only to be discarded.
    pub fn skip(&mut self, bytes: usize, reply: Reply) {
        self.clear();
        self.total = bytes;
        self.left = bytes;
        self.failure = Some(reply);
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

    /// Whether none of it is in host memory.
    pub fn is_all_on_devices(&self) -> bool {
        self.regions.iter().all(|(memory, _)| !memory.backing.medium.is_host())
    }

    /// The files and GPUs that it is on.
    pub fn devices(&self) -> Vec<DeviceId> {
        let mut devices = Vec::new();
        for device in self.regions.iter().filter_map(|(memory, _)| memory.backing.device) {
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        devices
    }

    /// Whether it is all on one GPU.
    pub fn is_on_one_gpu(&self) -> bool {
        matches!(self.devices()[..], [DeviceId::Gpu(_)]) && self.is_all_on_devices()
    }

    /// Gives its files' and GPUs' bytes room in host memory. [`Payload::copy_with_devices`] then loads them.
    pub fn stage_to_send(&mut self) {
        self.stage(Direction::Load);
    }

    /// The same for bytes that are to be received, unless it has been done or there is no need.
    /// Once they have all come, [`Payload::copy_with_devices`] stores them.
    pub fn stage_to_receive(&mut self) {
        if self.staged.direction.is_none() && self.failure.is_none() && !self.is_in_host_memory() {
            self.stage(Direction::Store);
        }
    }

    fn stage(&mut self, direction: Direction) {
        if let Err(error) = self.staged.replace(direction, &self.regions, &mut self.spans) {
            self.fail_in_medium(self.regions[0].0.id, &error);
        }
    }

    /// Has [`Payload::copy_with_devices`] fill each span from a neighbour's GPU. It must all be on one of ours.
    pub fn set_gpu_sources(&mut self, sources: Vec<(Arc<PeerRegion>, usize)>) {
        assert!(self.is_on_one_gpu() && sources.len() == self.spans.len());
        self.gpu_sources = sources;
    }

    /// Whether bytes have yet to be stored in its files or GPUs.
    pub fn needs_store(&self) -> bool {
        self.failure.is_none() && (self.staged.direction == Some(Direction::Store) || !self.gpu_sources.is_empty())
    }

    /// Loads or stores what was staged. It may block for ever, so it is only for the copy pool.
    ///
    /// It pins even our own regions, since a transfer can end without waiting for a load. Host memory is not touched,
    /// so a disk that hangs does not keep that from being revoked.
    pub fn copy_with_devices(&mut self) {
        let on_devices = self.regions.iter().filter(|(memory, _)| !memory.backing.medium.is_host());
        let pins = on_devices.map(|(memory, _)| memory.pin().ok_or(memory.id));
        let copied = pins.collect::<Result<Vec<_>, _>>().map(|_pins| {
            // SAFETY: the regions that it copies to or from are pinned.
            unsafe {
                if self.gpu_sources.is_empty() { self.staged.copy().map(|()| true) } else { self.copy_from_gpu() }
            }
        });
        match copied {
            Ok(Ok(true)) => {}
            Ok(Ok(false)) => self.interrupt(),
            Ok(Err((region, error))) => self.fail_in_medium(region, &error),
            Err(revoked) => self.fail_touched(Status::Stale, revoked),
        }
    }

    /// Returns whether the neighbour's memory could be mapped.
    ///
    /// # Safety
    /// Its regions must be pinned.
    unsafe fn copy_from_gpu(&self) -> Result<bool, (RegionId, io::Error)> {
        let memory = &self.regions[0].0;
        let gpu = memory.backing.medium.gpu().expect("only a payload on a GPU is given sources");
        let mut moves = Vec::new();
        for (span, (source, offset)) in self.spans.iter().zip(&self.gpu_sources).filter(|(span, _)| span.len > 0) {
            let Some(from) = source.locate(gpu, *offset, span.len) else { return Ok(false) };
            moves.push(Move { to: span.address, from, len: span.len });
        }
        // SAFETY: the caller keeps the destinations registered, and `gpu_sources` keeps the sources mapped.
        unsafe { gpu.copy(&moves) }.map(|()| true).map_err(|error| (memory.id, error))
    }

    /// It could not be pulled from the peer, who is to send it again. Part of it may have been stored.
    pub fn interrupt(&mut self) {
        self.failure.get_or_insert(Reply { touched: true, ..Reply::refusal(Status::Interrupted, 0) });
    }

    fn fail_in_medium(&mut self, region: RegionId, error: &io::Error) {
        log::warn!("a transfer failed on region {region}: {error}");
        self.fail_touched(status_of(error), region);
    }

    /// A reply names only a region that a peer has asked for.
    fn fail_touched(&mut self, status: Status, region: RegionId) {
        let refusal = Reply::refusal(status, if self.guarded { region } else { 0 });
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
        let reply = self.failure.unwrap_or_default();
        self.clear();
        reply
    }
}
