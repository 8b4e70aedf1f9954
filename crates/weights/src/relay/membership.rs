//! A receiver's place in its chain: a thread that reports to the tracker, and learns whom to read from.
//!
//! Any source can be the tracker, so a member takes the first that answers. Without one it reads from the sources.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::thread::Thread;
use std::time::{Duration, Instant};

use polyrail::internal::{lock, thread_waker};
use polyrail::{Card, Peer};

use super::tracker::Bulletin;
use crate::base::error::Result;
use crate::base::ids::{encode, fingerprint};
use crate::base::threads::{CHECK_INTERVAL, Check, Stop, spawn, wait_until};
use crate::net::call::{call, tell, wait};
use crate::net::node::Node;
use crate::net::words::RemoteWords;
use crate::plan::chain::Joining;
use crate::plan::rates::Report;
use crate::wire::{Descriptor, Message, Request};

const TRACKER_TIMEOUT: Duration = Duration::from_secs(3);
const REJOIN_PAUSE: Duration = Duration::from_millis(200);
/// While new orders are awaited, the pause between reports starts at this and doubles.
const URGENT_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(2);
/// The longest that a receiver stays for its children, once it has finished.
const LONGEST_STAY: Duration = Duration::from_millis(1500);
const FAREWELL: Duration = Duration::from_millis(100);

/// Whom to read from.
#[derive(Clone, Debug, PartialEq)]
pub enum Parent {
    Undecided,
    Sources,
    Member(u64, Card),
}

impl fmt::Display for Parent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Parent::Undecided => "nobody",
            Parent::Sources => "the source",
            Parent::Member(_, card) => card.name(),
        })
    }
}

struct State {
    report: Report,
    parent: Parent,
    /// Changes while any member of the chain reads.
    chain_moved: u64,
    round_trip: Duration,
    is_needed: bool,
}

struct Shared {
    node: Arc<Node>,
    chain: u64,
    chunks: u64,
    member: u64,
    joining: Joining,
    started: Instant,
    state: Mutex<State>,
    tracker: Mutex<Option<Peer>>,
    released: Condvar,
    receiver: Waker,
    stop: Stop,
}

/// Dropping it leaves the chain.
pub struct Membership {
    shared: Arc<Shared>,
    thread: Thread,
}

impl Membership {
    /// The calling thread is unparked when its parent changes. `member` is not zero.
    pub fn join(node: &Arc<Node>, sources: &[Peer], chain: u64, chunks: u64, member: u64) -> Result<Self> {
        let card = node.engine.card();
        let is_beside_source = sources.iter().all(|source| source.card().host() == card.host());
        let joining = Joining { host: fingerprint(card.host().as_bytes()), reach: node.reach, is_beside_source };
        let (report, parent) = (Report::default(), Parent::Undecided);
        let shared = Arc::new(Shared {
            node: Arc::clone(node),
            chain,
            chunks,
            member,
            joining,
            started: Instant::now(),
            state: Mutex::new(State { report, parent, chain_moved: 0, round_trip: Duration::ZERO, is_needed: false }),
            tracker: Mutex::default(),
            released: Condvar::new(),
            receiver: thread_waker(),
            stop: Stop::default(),
        });
        // Every member must try them in the same order, whatever order its user gave.
        let mut trackers = sources.to_vec();
        trackers.sort_by_key(Peer::incarnation);
        let own = Arc::clone(&shared);
        Ok(Self { shared, thread: spawn("polyrail-member", move || own.run(&trackers))? })
    }

    /// Notes our progress, and gives the parent if it is no longer `current`, and the chain's progress.
    pub fn exchange(&self, done: u64, moved: u64, current: &Parent) -> (Option<Parent>, u64) {
        let mut state = lock(&self.shared.state);
        // Chunks that have been read count only once they can be served.
        (state.report.done, state.report.moved) = (done, moved.min(done));
        ((state.parent != *current).then(|| state.parent.clone()), state.chain_moved)
    }

    /// The time of one exchange with the tracker, at best.
    pub fn round_trip(&self) -> Duration {
        lock(&self.shared.state).round_trip
    }

    /// Says that a parent does not answer. It is no longer ours.
    pub fn complain(&self, parent: u64) {
        let mut state = lock(&self.shared.state);
        if matches!(state.parent, Parent::Member(current, _) if current == parent) {
            (state.report.failed, state.parent) = (Some(parent), Parent::Undecided);
            self.thread.unpark();
        }
    }

    /// Waits, briefly, until no child needs us. Our last progress must have been noted.
    pub fn stay_for_children(&self, check: Check) -> Result<()> {
        self.thread.unpark();
        let started = Instant::now();
        loop {
            let state = wait_until(&self.shared.released, lock(&self.shared.state), CHECK_INTERVAL, |it| !it.is_needed);
            if !state.is_needed || started.elapsed() >= LONGEST_STAY {
                return Ok(());
            }
            drop(state);
            check()?;
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Shared { chain, member, .. } = *self.shared;
        self.shared.stop.request();
        self.thread.unpark();
        let tracker = lock(&self.shared.tracker).take();
        if let Some(Ok(farewell)) = tracker.map(|tracker| tell(&tracker, &Message::Leave { chain, member })) {
            farewell.wait_for(FAREWELL);
        }
    }
}

impl Shared {
    fn run(&self, trackers: &[Peer]) {
        while !self.stop.is_requested() {
            for tracker in trackers {
                let Err(error) = self.follow(&tracker.with_timeout(TRACKER_TIMEOUT)) else { return };
                log::debug!("{} does not track us: {error}", tracker.name());
                *lock(&self.tracker) = None;
                self.set_parent(Parent::Sources);
                lock(&self.state).is_needed = false;
                self.released.notify_all();
            }
            std::thread::park_timeout(REJOIN_PAUSE);
        }
    }

    fn report(&self) -> Report {
        Report { at: self.started.elapsed(), ..lock(&self.state).report }
    }

    fn set_parent(&self, parent: Parent) {
        let mut state = lock(&self.state);
        (state.parent, state.report.failed) = (parent, None);
        self.receiver.wake_by_ref();
    }

    /// Returns `Ok` only when we have left.
    fn follow(&self, tracker: &Peer) -> Result<()> {
        let Shared { chain, chunks, member, joining, .. } = *self;
        let check: Check = &mut || self.stop.check();
        check()?;
        *lock(&self.tracker) = Some(tracker.clone());
        let card = self.node.engine.card().to_bytes();
        let request = Request::Join { chain, chunks, member, card, joining, report: self.report() };
        let bulletin: Descriptor = call(&self.node, tracker, request, TRACKER_TIMEOUT, check)?;
        let mut bulletin = RemoteWords::new(&self.node.engine, &bulletin.region()?)?;

        let (mut followed, mut urgent_pause, mut round_trip) = (None, URGENT_PAUSE, Duration::MAX);
        while !self.stop.is_requested() {
            let report = self.report();
            bulletin.read.set_notification(Some(&encode(&Message::Report { chain, member, report })))?;
            let exchange = tracker.submit(&bulletin.read)?;
            wait(&exchange, check)?;
            round_trip = round_trip.min(exchange.elapsed());
            let Some(Bulletin { orders, interval, moved }) = bulletin.get().map(Bulletin::from_words) else { continue };

            let mut state = lock(&self.state);
            (state.chain_moved, state.round_trip) = (moved, round_trip);
            state.is_needed = !orders.may_leave && !joining.is_beside_source;
            drop(state);
            self.released.notify_all();
            if followed != Some(orders.parent)
                && let Some(parent) = self.find(tracker, orders.parent, check)?
            {
                followed = Some(orders.parent);
                self.set_parent(parent);
            }

            let state = lock(&self.state);
            let is_urgent = state.parent == Parent::Undecided || (state.report.done == chunks && !orders.may_leave);
            drop(state);
            let interval = interval.min(LONGEST_INTERVAL);
            urgent_pause = if is_urgent { interval.min(2 * urgent_pause) } else { URGENT_PAUSE };
            std::thread::park_timeout(if is_urgent { urgent_pause } else { interval });
        }
        Ok(())
    }

    /// `None` if that parent has left meanwhile.
    fn find(&self, tracker: &Peer, parent: Option<u64>, check: Check) -> Result<Option<Parent>> {
        let Some(member) = parent else { return Ok(Some(Parent::Sources)) };
        let request = Request::Card { chain: self.chain, member };
        let card: Option<Vec<u8>> = call(&self.node, tracker, request, TRACKER_TIMEOUT, check)?;
        Ok(card.map(|card| Card::from_bytes(&card)).transpose()?.map(|card| Parent::Member(member, card)))
    }
}
