//! An open endpoint and the lanes that share it: what is posted for each, and whom each event is for.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Instant;

use polyrail_proto::RegionId;
use polyrail_proto::flow::{Flow, HEADER, Kind, tag_of};

use super::berth::{Berth, Read};
use super::library::{Domain, Endpoint, Event, Local, OpId, PeerId, Posted, Traits};
use super::loans::ReadRecord;
use super::peers::Peers;
use super::pool::Pool;
use crate::lane::Lane;

/// Reads that one lane may have posted, so that a stopped peer cannot fill the device's queue.
const MOST_READS: usize = 128;

/// Marks the messages for one berth. It is random, so those of an earlier lane find nobody.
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

pub(super) struct Exchange {
    /// Dropped before the buffers that it may be using.
    pub endpoint: Box<dyn Endpoint>,
    pub pool: Pool,
    pub berths: BTreeMap<Tag, Berth>,
    peers: Peers,
    traits: Traits,
    ops: Vec<Option<Op>>,
    free_ops: Vec<OpId>,
    events: Vec<Event>,
    /// Berths with work that the endpoint has refused for now. No event says when it would take it.
    pub backlog: BTreeSet<Tag>,
    /// Berths whose lanes have something to do.
    pub news: Vec<Tag>,
    /// Regions with a loan that its lane never saw returned, so that a peer may still be reading them.
    pub orphans: BTreeSet<RegionId>,
    /// While this is set no read is posted, so that those under way run out.
    pub draining: bool,
    pub record: ReadRecord,
    pub active_at: Instant,
    pub broken: Option<io::Error>,
}

impl Exchange {
    pub fn open(domain: &Arc<dyn Domain>) -> io::Result<Self> {
        Ok(Self {
            endpoint: Arc::clone(domain).open_endpoint()?,
            pool: Pool::new(Arc::clone(domain)),
            berths: BTreeMap::new(),
            peers: Peers::new(domain.traits()),
            traits: domain.traits().clone(),
            ops: Vec::new(),
            free_ops: Vec::new(),
            events: Vec::new(),
            backlog: BTreeSet::new(),
            news: Vec::new(),
            orphans: BTreeSet::new(),
            draining: false,
            record: ReadRecord::default(),
            active_at: Instant::now(),
            broken: None,
        })
    }

    pub fn admit(&mut self, tag: Tag, lane: Weak<Lane>, dialled: bool) {
        self.berths.insert(tag, Berth { lane, flow: Flow::new(dialled), ..Berth::default() });
    }

    pub fn berth(&mut self, tag: Tag) -> io::Result<&mut Berth> {
        self.berths.get_mut(&tag).ok_or_else(reopened)
    }

    /// Gives a berth its far end. Returns `false` if only a new endpoint can reach that.
    pub fn connect(&mut self, tag: Tag, address: &[u8], far_tag: Tag) -> io::Result<bool> {
        let berth = self.berths.get_mut(&tag).ok_or_else(reopened)?;
        (berth.peer, berth.flow.far_tag) = (self.peers.meet(&mut *self.endpoint, address)?, far_tag);
        Ok(berth.peer.is_some())
    }

    /// Removes a berth that has no read posted. Its sends finish by themselves.
    pub fn evict(&mut self, tag: Tag) {
        let Some(berth) = self.berths.remove(&tag) else { return };
        berth.outbox.into_iter().for_each(|buffer| self.pool.put(buffer));
        berth.keys.into_values().chain(berth.stale_keys).for_each(|key| self.endpoint.release(key));
        self.orphans.extend(berth.loans.into_iter().flatten());
        if let Some(peer) = berth.peer {
            self.peers.release(&mut *self.endpoint, peer, berth.flow.has_heard());
        }
    }

    /// Queues a message whose body is in `buffer` already, after room for the header.
    pub fn queue(berth: &mut Berth, kind: Kind, mut buffer: Local, body: usize) {
        // SAFETY: the buffer is the pool's, and nothing else has it.
        unsafe { buffer.span.pointer().copy_from(berth.flow.stamp(kind).as_ptr(), HEADER) };
        buffer.span.len = HEADER + body;
        berth.outbox.push_back(buffer);
    }

    /// Queues a short message.
    pub fn say(pool: &mut Pool, berth: &mut Berth, kind: Kind, body: &[u8]) -> io::Result<()> {
        let buffer = pool.take()?;
        assert!(HEADER + body.len() <= buffer.span.len);
        // SAFETY: as above, and the body fits.
        unsafe { buffer.span.pointer().add(HEADER).copy_from(body.as_ptr(), body.len()) };
        Self::queue(berth, kind, buffer, body.len());
        Ok(())
    }

    /// Posts what a berth has waiting, as far as the endpoint takes it. Returns whether it took any.
    pub fn pump(&mut self, tag: Tag) -> bool {
        let mut posted = false;
        while let Some(op) = self.next_op(tag) {
            let id = self.free_ops.pop().unwrap_or_else(|| {
                self.ops.push(None);
                self.ops.len() - 1
            });
            // SAFETY: a buffer returns to the pool only when its send is done. A region is not released while a read
            // into it is among the operations, unless the endpoint has been dropped.
            let result = unsafe {
                match op.work {
                    Work::Send(buffer) => self.endpoint.send(id, op.peer, buffer),
                    Work::Read(read) => self.endpoint.read(id, op.peer, read.into, read.key, read.address),
                }
            };
            let Some(berth) = self.berths.get_mut(&tag).filter(|_| !matches!(result, Ok(Posted::Refused))) else {
                self.free_ops.push(id);
                self.backlog.insert(tag);
                break;
            };
            match op.work {
                Work::Send(_) => (_, berth.sending) = (berth.outbox.pop_front(), berth.sending + 1),
                Work::Read(read) => {
                    (_, berth.reading) = (berth.queued.pop_front(), berth.reading + 1);
                    berth.bytes_reading += read.into.span.len;
                }
            }
            self.peers.hold(op.peer);
            (self.ops[id], posted) = (Some(op), true);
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
        let berth = self.berths.get_mut(&tag).filter(|berth| berth.failure.is_none())?;
        let peer = berth.peer?;
        if berth.flow.has_credit()
            && let Some(region) = berth.withdrawn.pop()
        {
            berth.failure = Self::say(&mut self.pool, berth, Kind::Forget, &region.to_le_bytes()).err();
        }
        let may_read = berth.reading < MOST_READS && berth.bytes_reading < self.traits.most_reading && !self.draining;
        let read = || berth.queued.front().filter(|_| may_read).copied();
        let work = berth.outbox.front().copied().map(Work::Send).or_else(|| read().map(Work::Read))?;
        Some(Op { tag, peer, work })
    }

    fn finish(&mut self, id: OpId, result: io::Result<()>) {
        let Some(Op { tag, peer, work }) = self.ops.get_mut(id).and_then(Option::take) else { return };
        self.free_ops.push(id);
        match (work, self.berths.get_mut(&tag)) {
            (Work::Send(buffer), berth) => {
                self.pool.put(buffer);
                berth.into_iter().for_each(|berth| berth.sending -= 1);
            }
            (Work::Read(read), Some(berth)) => {
                berth.reading -= 1;
                berth.bytes_reading -= read.into.span.len;
                if berth.failure.is_none() {
                    self.record.note(&result);
                }
                self.news.extend(berth.end_read(read.pull, result.is_err()).then_some(tag));
                self.backlog.extend((!berth.queued.is_empty()).then_some(tag));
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
        for (tag, berth) in self.berths.iter_mut().filter(|(_, berth)| berth.peer == Some(peer)) {
            berth.failure.get_or_insert_with(|| io::Error::other(error.to_string()));
            heard |= berth.flow.has_heard();
            self.news.push(*tag);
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
                    if let Some((tag, berth)) = tag_of(&message).and_then(|tag| Some((tag, self.berths.get_mut(&tag)?)))
                    {
                        berth.arrive(message);
                        self.news.push(tag);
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
        let is_busy = |berth: &Berth| berth.sending > 0 || berth.has_bulk();
        !self.backlog.is_empty() || (!self.traits.wakes_to_retry && self.berths.values().any(is_busy))
    }

    pub fn reads_into(&self, region: RegionId) -> bool {
        self.ops.iter().flatten().any(|op| matches!(op.work, Work::Read(read) if read.region == region))
    }

    pub fn lends(&self, region: RegionId) -> bool {
        self.berths.values().any(|berth| berth.lends(region))
    }

    /// How many sends of closed lanes have not finished.
    pub fn abandoned_sends(&self) -> usize {
        self.ops.iter().flatten().filter(|op| !self.berths.contains_key(&op.tag)).count()
    }

    pub fn has_sent_all(&self) -> bool {
        self.berths.values().all(|berth| berth.failure.is_some() || (berth.outbox.is_empty() && berth.sending == 0))
    }
}

/// The error of a lane that is not at fault.
pub(super) fn reopened() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "its endpoint was closed")
}
