//! An open endpoint and the lanes that share it: what is posted for each, and whom each event is for.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use polyrail_proto::RegionId;
use polyrail_proto::flow::{Kind, tag_of};
use slab::Slab;

use super::buffers::Buffers;
use super::lane_state::{LaneState, Read};
use super::library::{Domain, Endpoint, Event, Local, OpId, PeerId, Posted, Traits};
use super::peers::Peers;
use super::read_failures::ReadFailures;
use crate::base::driver::DriverState;

/// Reads that one lane may have posted, so that a stopped peer cannot fill the device's queue.
const MOST_READS: usize = 128;

/// Marks the messages for one lane. It is random, so those of an earlier lane find nobody.
pub(super) type Tag = u64;

enum Work {
    Send(Local),
    Read(Read),
}

struct Op {
    tag: Tag,
    peer: PeerId,
    work: Work,
}

pub(super) struct EndpointState {
    /// Dropped before the buffers that it may be using.
    pub endpoint: Box<dyn Endpoint>,
    pub buffers: Buffers,
    pub lanes: BTreeMap<Tag, LaneState>,
    peers: Peers,
    traits: Traits,
    ops: Slab<Op>,
    events: Vec<Event>,
    /// Lanes with work that the endpoint has refused for now. No event says when it would take it.
    pub backlog: BTreeSet<Tag>,
    /// Lanes that have something to do.
    pub to_wake: Vec<Tag>,
    /// Regions with an export that its lane never saw returned, so that a peer may still be reading them.
    pub orphans: BTreeSet<RegionId>,
    /// While this is set no read is posted, so that those under way run out.
    pub draining: bool,
    pub read_failures: ReadFailures,
    pub active_at: Instant,
    pub broken: Option<io::Error>,
}

impl EndpointState {
    pub fn open(domain: &Arc<dyn Domain>) -> io::Result<Self> {
        Ok(Self {
            endpoint: Arc::clone(domain).open_endpoint()?,
            buffers: Buffers::new(Arc::clone(domain)),
            lanes: BTreeMap::new(),
            peers: Peers::new(domain.traits()),
            traits: domain.traits().clone(),
            ops: Slab::new(),
            events: Vec::new(),
            backlog: BTreeSet::new(),
            to_wake: Vec::new(),
            orphans: BTreeSet::new(),
            draining: false,
            read_failures: ReadFailures::default(),
            active_at: Instant::now(),
            broken: None,
        })
    }

    pub fn admit(&mut self, tag: Tag, lane: Arc<DriverState>, dialled: bool) {
        self.lanes.insert(tag, LaneState::new(lane, dialled));
    }

    pub fn lane(&mut self, tag: Tag) -> io::Result<&mut LaneState> {
        self.lanes.get_mut(&tag).ok_or_else(reopened)
    }

    /// Gives a lane its far end. Returns `false` if only a new endpoint can reach that.
    pub fn connect(&mut self, tag: Tag, address: &[u8], far_tag: Tag) -> io::Result<bool> {
        let lane = self.lanes.get_mut(&tag).ok_or_else(reopened)?;
        lane.peer = self.peers.meet(&mut *self.endpoint, address)?;
        lane.flow.far_tag = far_tag;
        Ok(lane.peer.is_some())
    }

    /// Removes a lane that has no read posted. Its sends finish by themselves.
    pub fn remove_lane(&mut self, tag: Tag) {
        let Some(lane) = self.lanes.remove(&tag) else { return };
        for buffer in lane.outbox {
            // SAFETY: it is one of ours, and was never posted.
            unsafe { self.buffers.put(buffer) };
        }
        lane.keys.into_values().chain(lane.stale_keys).for_each(|key| self.endpoint.release(key));
        self.orphans.extend(lane.exports.into_iter().flatten());
        if let Some(peer) = lane.peer {
            self.peers.release(&mut *self.endpoint, peer, lane.flow.has_heard());
        }
    }

    /// Posts what a lane has waiting, as far as the endpoint takes it. Returns whether it took any.
    pub fn pump(&mut self, tag: Tag) -> bool {
        let mut posted = false;
        while let Some(op) = self.next_op(tag) {
            let id = self.ops.vacant_key();
            // SAFETY: a buffer is used again only when its send is done. A region is not released while a read
            // into it is among the operations, unless the endpoint has been dropped.
            let result = unsafe {
                match op.work {
                    Work::Send(buffer) => self.endpoint.send(id, op.peer, buffer),
                    Work::Read(read) => self.endpoint.read(id, op.peer, read.into, read.key, read.address),
                }
            };
            let Some(lane) = self.lanes.get_mut(&tag).filter(|_| !matches!(result, Ok(Posted::Refused))) else {
                self.backlog.insert(tag);
                break;
            };
            match op.work {
                Work::Send(_) => {
                    lane.outbox.pop_front();
                    lane.sending += 1;
                }
                Work::Read(read) => {
                    lane.queued.pop_front();
                    lane.reading += 1;
                    lane.bytes_reading += read.into.span.len;
                }
            }
            self.peers.hold(op.peer);
            self.ops.insert(op);
            posted = true;
            if !matches!(result, Ok(Posted::Pending)) {
                self.finish(id, result.map(drop));
            }
        }
        if posted {
            self.active_at = Instant::now();
        }
        posted
    }

    fn next_op(&mut self, tag: Tag) -> Option<Op> {
        let lane = self.lanes.get_mut(&tag).filter(|lane| lane.failure.is_none())?;
        let peer = lane.peer?;
        if lane.flow.has_credit()
            && let Some(region) = lane.withdrawn.pop()
        {
            lane.failure = lane.queue_short(&mut self.buffers, Kind::Forget, &region.to_le_bytes()).err();
        }
        let may_read = lane.reading < MOST_READS && lane.bytes_reading < self.traits.most_reading && !self.draining;
        let read = || lane.queued.front().filter(|_| may_read).copied();
        let work = lane.outbox.front().copied().map(Work::Send).or_else(|| read().map(Work::Read))?;
        Some(Op { tag, peer, work })
    }

    fn finish(&mut self, id: OpId, result: io::Result<()>) {
        let Some(Op { tag, peer, work }) = self.ops.try_remove(id) else { return };
        match (work, self.lanes.get_mut(&tag)) {
            (Work::Send(buffer), lane) => {
                // SAFETY: it is one of ours, and its send is done.
                unsafe { self.buffers.put(buffer) };
                if let Some(lane) = lane {
                    lane.sending -= 1;
                }
            }
            (Work::Read(read), Some(lane)) => {
                lane.reading -= 1;
                lane.bytes_reading -= read.into.span.len;
                if lane.failure.is_none() {
                    self.read_failures.note(&result);
                }
                if lane.end_read(read.pull, result.is_err()) {
                    self.to_wake.push(tag);
                }
                if !lane.queued.is_empty() {
                    self.backlog.insert(tag);
                }
            }
            (Work::Read(_), None) => {}
        }
        if let Err(error) = result {
            self.fail_peer(peer, &error);
        }
        self.peers.release(&mut *self.endpoint, peer, false);
    }

    /// A broken connection may have lost messages of any lane that shares it.
    fn fail_peer(&mut self, peer: PeerId, error: &io::Error) {
        let mut heard = false;
        for (tag, lane) in self.lanes.iter_mut().filter(|(_, lane)| lane.peer == Some(peer)) {
            lane.failure.get_or_insert_with(|| io::Error::other(error.to_string()));
            heard |= lane.flow.has_heard();
            self.to_wake.push(*tag);
        }
        self.peers.fail(&mut *self.endpoint, peer, heard);
    }

    /// Makes progress for every lane. Returns whether there was any.
    pub fn poll(&mut self) -> bool {
        let mut events = std::mem::take(&mut self.events);
        let mut progress = self.endpoint.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Message(message) => {
                    if let Some((tag, lane)) = tag_of(&message).and_then(|tag| Some((tag, self.lanes.get_mut(&tag)?))) {
                        lane.arrive(message);
                        self.to_wake.push(tag);
                    }
                }
                Event::Done(id, result) => self.finish(id, result),
                Event::PeerFailed(peer, error) => self.fail_peer(peer, &error),
                Event::Broken(error) => self.broken = Some(error),
            }
        }
        self.events = events;
        if progress {
            self.active_at = Instant::now();
        }
        for tag in std::mem::take(&mut self.backlog) {
            progress |= self.pump(tag);
        }
        progress
    }

    /// Whether it has work that its descriptor would not announce.
    pub fn needs_polling(&self) -> bool {
        let is_busy = |lane: &LaneState| lane.sending > 0 || lane.has_bulk();
        !self.backlog.is_empty() || (!self.traits.wakes_to_retry && self.lanes.values().any(is_busy))
    }

    pub fn reads_into(&self, region: RegionId) -> bool {
        self.ops.iter().any(|(_, op)| matches!(op.work, Work::Read(read) if read.region == region))
    }

    pub fn exports(&self, region: RegionId) -> bool {
        self.lanes.values().any(|lane| lane.exports(region))
    }

    /// How many sends of closed lanes have not finished.
    pub fn abandoned_sends(&self) -> usize {
        self.ops.iter().filter(|(_, op)| !self.lanes.contains_key(&op.tag)).count()
    }

    pub fn has_sent_all(&self) -> bool {
        self.lanes.values().all(|lane| lane.failure.is_some() || (lane.outbox.is_empty() && lane.sending == 0))
    }
}

/// The error of a lane that is not at fault.
pub(super) fn reopened() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "its endpoint was closed")
}
