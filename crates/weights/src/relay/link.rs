//! Reading chunks from one source or relay.
//!
//! Each chunk that is queued has a place, and may be read once the upstream's counter has passed that. At a relay of
//! tensors the place is the chunk's number. Files are first loaded into a session's slots, and there the place is how
//! many chunks the session was asked for before it. A source of tensors has everything, and no counter.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use polyrail::{Batch, ErrorKind, Peer, RemoteRegion, Transfer};

use crate::base::CHUNK_BYTES;
use crate::base::error::{Error, Result, ensure};
use crate::base::ids::random;
use crate::base::threads::{StopOnDrop, spawn};
use crate::net::call::{call, tell};
use crate::net::node::Node;
use crate::net::words::RemoteWords;
use crate::wire::{Descriptor, Message, Opened, Request};

/// Chunks in flight. The number is kept to what the link delivers in about this time, and a few round trips.
const FEWEST_IN_FLIGHT: usize = 3;
const MOST_IN_FLIGHT: usize = 1024;
const FLIGHT_TIME: Duration = Duration::from_millis(10);
/// A child sees chunks only when a whole transfer has ended, so none is longer than this.
const MOST_PER_TRANSFER: usize = 16;
/// The pause between two looks at the counter settles where about every second one finds it changed.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(8);
/// An upstream with work is probed at least this often. That shows whether it lives, and its round trip at a quiet moment.
const QUIET: Duration = Duration::from_millis(100);

/// Where the chunks lie at an upstream.
pub enum Feed {
    /// All of them are in these regions.
    Ready(Arc<[RemoteRegion]>),
    /// The upstream must be asked to open the feed of this number, with at most so many slots.
    Open { feed: u64, slots: u32 },
}

/// Where one chunk can be read.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub regions: &'a [RemoteRegion],
    /// Where its slot begins in the first region, if it has been loaded into one.
    pub offset: u64,
}

#[derive(Clone, Copy)]
struct Queued {
    chunk: u64,
    place: u64,
}

struct Read {
    chunks: Vec<Queued>,
    transfer: Transfer,
}

struct Open {
    regions: Arc<[RemoteRegion]>,
    counter: Option<RemoteWords<1>>,
    slots: Option<u64>,
}

pub struct Link {
    peer: Peer,
    waker: Waker,
    session: u64,
    opening: Option<(Receiver<Result<Opened>>, StopOnDrop)>,
    open: Option<Open>,
    queue: VecDeque<Queued>,
    /// The upstream's names for the last of the queued chunks, which it has not yet been asked to load.
    unasked: Vec<u64>,
    next_place: u64,
    counted: u64,
    reads: VecDeque<Read>,
    in_flight: usize,
    most_in_flight: usize,
    /// How many of those in flight have arrived, and wait only for an earlier read.
    early: usize,
    messages: Vec<Transfer>,
    /// A look at the counter, or a ping.
    probe: Option<Transfer>,
    probed_at: Instant,
    pause: Duration,
    heard_at: Instant,
    round_trip: Duration,
    /// Chunks that have been read.
    pub delivered: u64,
}

impl Link {
    /// It is opened in the background, which takes at most `patience` if the peer is silent.
    pub fn new(node: &Arc<Node>, peer: Peer, feed: Feed, patience: Duration, waker: &Waker) -> Result<Self> {
        let session = random();
        let (opening, open) = match feed {
            Feed::Ready(regions) => (None, Some(Open { regions, counter: None, slots: None })),
            Feed::Open { feed, slots } => {
                let ((sender, receiver), stop) = (mpsc::channel(), StopOnDrop::default());
                let (node, peer, waker, stopped) = (Arc::clone(node), peer.clone(), waker.clone(), stop.0.clone());
                spawn("polyrail-open", move || {
                    let request = Request::Open { feed, session, slots };
                    if sender.send(call(&node, &peer, request, patience, &mut || stopped.check())).is_err() {
                        _ = tell(&peer.with_timeout(patience), &Message::Close { session });
                    }
                    waker.wake();
                })?;
                (Some((receiver, stop)), None)
            }
        };
        Ok(Self {
            peer,
            waker: waker.clone(),
            session,
            opening,
            open,
            queue: VecDeque::new(),
            unasked: Vec::new(),
            next_place: 0,
            counted: 0,
            reads: VecDeque::new(),
            in_flight: 0,
            most_in_flight: FEWEST_IN_FLIGHT,
            early: 0,
            messages: Vec::new(),
            probe: None,
            probed_at: Instant::now(),
            pause: SHORTEST_PAUSE,
            heard_at: Instant::now(),
            round_trip: Duration::MAX,
            delivered: 0,
        })
    }

    /// Chunks that it has been given and has not yet delivered.
    pub fn pending(&self) -> usize {
        self.queue.len() + self.in_flight
    }

    /// Whether its next chunk lies before `room`, so that only the upstream can be holding it up.
    pub fn awaits_upstream(&self, room: u64) -> bool {
        self.queue.front().is_some_and(|next| next.chunk < room)
    }

    pub fn is_reading(&self) -> bool {
        !self.reads.is_empty()
    }

    /// How many chunks may be in flight. Early ones do not count, or a fast rail would wait for a slow one's slices.
    fn allowance(&self) -> usize {
        self.most_in_flight + self.early.min(MOST_IN_FLIGHT)
    }

    /// Whether another chunk may be queued.
    pub fn takes_more(&self) -> bool {
        let Some(open) = &self.open else { return false };
        let Some(slots) = open.slots else { return self.pending() < self.allowance() + self.per_transfer() };
        // A slot is used again only once it, and every one before it, has been read.
        let oldest = self.reads.front().map(|read| &read.chunks[0]).or(self.queue.front());
        oldest.is_none_or(|oldest| self.next_place - oldest.place < slots)
    }

    /// Queues a chunk, which a file server knows by `name`.
    pub fn push(&mut self, chunk: u64, name: u64) {
        if self.pending() == 0 {
            self.heard_at = Instant::now();
        }
        let mut place = chunk;
        if self.open.as_ref().is_some_and(|open| open.slots.is_some()) {
            place = self.next_place;
            self.next_place += 1;
            self.unasked.push(name);
        }
        self.queue.push_back(Queued { chunk, place });
    }

    /// Whether it has work, and has not answered for `limit` or has lost every lane.
    pub fn seems_dead(&self, limit: Duration) -> bool {
        let unanswered = self.probe.as_ref().map_or(Duration::ZERO, Transfer::elapsed).min(self.heard_at.elapsed());
        let has_lost_lanes = || {
            let lanes = self.peer.lanes();
            lanes.iter().all(|lane| lane.up == 0) && lanes.iter().any(|lane| lane.failures > 0)
        };
        self.pending() > 0 && (unanswered > limit || (unanswered > QUIET / 4 && has_lost_lanes()))
    }

    /// Takes in what has ended. Each chunk is given to `ended`, with whether it was read.
    pub fn collect(&mut self, node: &Node, mut ended: impl FnMut(u64, bool)) -> Result<()> {
        if let Some(opened) = self.opening.as_ref().and_then(|(receiver, _)| receiver.try_recv().ok()) {
            self.opening = None;
            let Opened { regions, counter, slots } = opened?;
            ensure!(slots != Some(0), "the peer has opened no slots");
            let regions = regions.iter().map(Descriptor::region).collect::<Result<_>>()?;
            let counter = Some(RemoteWords::new(&node.engine, &counter.region()?)?);
            self.open = Some(Open { regions, counter, slots: slots.map(u64::from) });
        }
        let mut outcome = Ok(());
        // Reads end nearly in order, and the chain can use a chunk only when those before it are there.
        while let Some(read) = self.reads.pop_front_if(|read| read.transfer.has_ended()) {
            let result = read.transfer.wait();
            read.chunks.iter().for_each(|queued| ended(queued.chunk, result.is_ok()));
            self.in_flight -= read.chunks.len();
            if result.is_ok() {
                self.note_delivery(&read);
            }
            outcome = outcome.and(result);
        }
        self.early = self.reads.iter().filter(|read| read.transfer.has_ended()).map(|read| read.chunks.len()).sum();
        for message in self.messages.extract_if(.., |message| message.has_ended()) {
            outcome = outcome.and(message.wait());
        }
        if let Some(probe) = self.probe.take_if(|probe| probe.has_ended()) {
            outcome = outcome.and(probe.wait().map(|()| self.note_probe(&probe)));
        }
        Ok(outcome?)
    }

    fn note_delivery(&mut self, read: &Read) {
        self.heard_at = Instant::now();
        self.delivered += read.chunks.len() as u64;
        let aim = FLIGHT_TIME + 4 * if self.round_trip == Duration::MAX { Duration::ZERO } else { self.round_trip };
        let (took, count) = (read.transfer.elapsed(), read.chunks.len());
        if took < aim && self.in_flight + 2 * count >= self.most_in_flight {
            self.most_in_flight = (self.most_in_flight + count).min(MOST_IN_FLIGHT);
        } else if took > 2 * aim {
            self.most_in_flight = self.most_in_flight.saturating_sub(count.div_ceil(2)).max(FEWEST_IN_FLIGHT);
        }
    }

    fn note_probe(&mut self, probe: &Transfer) {
        self.heard_at = Instant::now();
        self.round_trip = self.round_trip.min(probe.elapsed());
        let Some([counted]) = self.open.as_ref().and_then(|open| open.counter.as_ref()?.get()) else { return };
        let pause = if counted > self.counted { self.pause / 2 } else { self.pause * 2 };
        self.pause = pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.counted = self.counted.max(counted);
    }

    fn per_transfer(&self) -> usize {
        let slots = self.open.as_ref().and_then(|open| open.slots).map_or(usize::MAX, |slots| slots as usize);
        (self.most_in_flight.min(slots) / 4).clamp(1, MOST_PER_TRANSFER)
    }

    /// Starts what can be started of the chunks before `room`, and says when it should be called again if nothing wakes
    /// the caller first.
    pub fn advance(
        &mut self,
        room: u64,
        timeout: Duration,
        add: impl FnMut(&mut Batch, u64, Location) -> Result<()>,
    ) -> Result<Duration> {
        self.ask_to_load()?;
        // The first probe must not wait behind our own reads, or that wait would be taken for the round trip.
        if self.round_trip == Duration::MAX {
            self.probe_if_due(room)?;
        }
        self.start_reads(room, timeout, add)?;
        self.probe_if_due(room)
    }

    /// How many of the queued chunks could be read now.
    fn ready(&self, open: &Open, room: u64) -> usize {
        let is_there = |queued: &Queued| open.counter.is_none() || queued.place < self.counted;
        self.queue.iter().take_while(|queued| queued.chunk < room && is_there(queued)).count()
    }

    fn start_reads(
        &mut self,
        room: u64,
        timeout: Duration,
        mut add: impl FnMut(&mut Batch, u64, Location) -> Result<()>,
    ) -> Result<()> {
        let Some(open) = &self.open else { return Ok(()) };
        let (mut ready, per_transfer) = (self.ready(open, room), self.per_transfer());
        while ready > 0 && self.in_flight + ready.min(per_transfer) <= self.allowance() {
            let count = ready.min(per_transfer);
            let mut batch = Batch::read();
            batch.set_idle_timeout(timeout);
            for Queued { chunk, place } in self.queue.iter().take(count) {
                let offset = open.slots.map_or(0, |slots| place % slots * CHUNK_BYTES as u64);
                add(&mut batch, *chunk, Location { regions: &open.regions, offset })?;
            }
            let transfer = watched(self.peer.submit(&batch)?, &self.waker);
            self.reads.push_back(Read { chunks: self.queue.drain(..count).collect(), transfer });
            self.in_flight += count;
            ready -= count;
        }
        Ok(())
    }

    /// Gives the time until it should be called again.
    fn probe_if_due(&mut self, room: u64) -> Result<Duration> {
        let Some(open) = &self.open else { return Ok(QUIET) };
        if self.probe.is_some() || !(self.is_reading() || self.awaits_upstream(room)) {
            return Ok(QUIET / 4);
        }
        let ready = self.ready(open, room);
        let wants_count = ready < self.per_transfer() && self.queue.get(ready).is_some_and(|next| next.chunk < room);
        let due = match self.round_trip {
            Duration::MAX => self.probed_at,
            _ if wants_count => self.probed_at + self.pause,
            _ => self.probed_at + QUIET,
        };
        let wait = due.saturating_duration_since(Instant::now());
        if !wait.is_zero() {
            return Ok(wait);
        }
        let probe = match &open.counter {
            Some(counter) => self.peer.submit(&counter.read)?,
            None => self.peer.ping()?,
        };
        (self.probe, self.probed_at) = (Some(watched(probe, &self.waker)), Instant::now());
        Ok(QUIET / 4)
    }

    /// Asks for several chunks at once, unless the upstream would run out of work.
    fn ask_to_load(&mut self) -> Result<()> {
        let Some(slots) = self.open.as_ref().and_then(|open| open.slots) else { return Ok(()) };
        let (unasked, asked) = (self.unasked.len() as u64, (self.queue.len() - self.unasked.len()) as u64);
        if unasked > 0 && (unasked >= slots / 4 || asked <= slots / 4) {
            let message = Message::Load { session: self.session, chunks: std::mem::take(&mut self.unasked) };
            self.messages.push(tell(&self.peer, &message)?);
        }
        Ok(())
    }

    /// Gives back the chunks that it has not begun to read. It lets the reads finish, unless told to `abandon` them.
    pub fn retire(&mut self, abandon: bool) -> impl Iterator<Item = u64> {
        self.opening = None;
        self.unasked.clear();
        self.probe.iter().for_each(Transfer::stop);
        self.reads.iter().filter(|_| abandon).for_each(|read| read.transfer.stop());
        self.queue.drain(..).map(|queued| queued.chunk)
    }

    /// Whether it can be dropped without a wait.
    pub fn is_idle(&self) -> bool {
        self.reads.is_empty() && self.probe.is_none()
    }

    /// For a retired link, which sends no probes: whether its reads have had long enough.
    pub fn is_overdue(&self, limit: Duration) -> bool {
        self.heard_at.elapsed() > limit
    }

    pub fn silence(&self) -> Error {
        Error::new(ErrorKind::Unreachable, format!("{} has stopped answering", self.peer.name()))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.retire(true).for_each(drop);
        self.messages.iter().for_each(Transfer::stop);
        // Their memory must be quiet before it is used again.
        self.reads.iter().for_each(|read| _ = read.transfer.wait());
        if self.open.as_ref().is_some_and(|open| open.slots.is_some()) {
            _ = tell(&self.peer.with_timeout(Duration::from_secs(1)), &Message::Close { session: self.session });
        }
    }
}

/// Has `waker` woken when the transfer ends.
fn watched(mut transfer: Transfer, waker: &Waker) -> Transfer {
    if Pin::new(&mut transfer).poll(&mut Context::from_waker(waker)).is_ready() {
        waker.wake_by_ref();
    }
    transfer
}
