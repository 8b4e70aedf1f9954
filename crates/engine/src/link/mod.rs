//! A link: everything that we have to one incarnation of a peer. It carries out what the protocol's initiator decides.

mod driving;
mod journal;
mod registry;
mod reporting;
mod zeroing;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use polyrail_proto::initiator::{Action, Cause, Initiator, Job, Request, TransferId};
use polyrail_proto::limits::{MAX_ACTIVE_TRANSFERS, MAX_RAILS};
use polyrail_proto::pairing::{Failure, FailureKind, Route};
use polyrail_proto::slice::ALWAYS_COPIED;
use polyrail_proto::wire::{Card, RailInfo, Reply, Status, WireError};
use polyrail_proto::{LaneId, RegionId, Time};
pub(crate) use registry::Links;

use self::journal::Journal;
use self::zeroing::zero_destinations;
use crate::lane::{Broken, Holder, Lane, Reach};
use crate::monitor::{PeerMeter, RailMeter};
use crate::progress::nanos;
use crate::region::stale;
use crate::shared::Shared;
use crate::spin::SPIN;
use crate::sync::lock;
use crate::transfer::Completion;
use crate::{Effect, Error, Result};

pub(crate) struct Link {
    pub name: String,
    pub incarnation: u64,
    /// For a forked child, which can take none of the engine's locks.
    pub first_card: Arc<Card>,
    state: Mutex<State>,
    /// When it next needs the timer, in nanoseconds.
    due: AtomicU64,
    /// When a caller last drove or polled it, in nanoseconds.
    attended_at: AtomicU64,
    /// The `Peer`s that name it.
    handles: AtomicUsize,
    meter: Option<Arc<PeerMeter>>,
}

struct State {
    initiator: Initiator<Arc<Completion>>,
    lanes: BTreeMap<LaneId, Arc<Lane>>,
    card: Arc<Card>,
    /// Rails that its earlier cards had.
    withdrawn: Vec<RailInfo>,
    /// Where the peer gave us its card.
    dialled: Option<SocketAddr>,
    /// The lane that callers hold.
    claimed: Option<(LaneId, Arc<Lane>)>,
    tick_at: Time,
    journal: Journal,
    /// Of each open lane, if the engine is watched.
    meters: BTreeMap<LaneId, Arc<RailMeter>>,
}

impl Link {
    fn new(shared: &Shared, card: Arc<Card>, dialled: Option<SocketAddr>, first_lane: LaneId) -> Self {
        let initiator = Initiator::new(&shared.roster.topology(&card, dialled), shared.streams, first_lane);
        let (name, incarnation, lanes) = (card.name.clone(), card.incarnation, BTreeMap::new());
        let first_card = Arc::clone(&card);
        let (withdrawn, tick_at, journal, meters) = (Vec::new(), Time::MAX, Journal::default(), BTreeMap::new());
        let state = State { initiator, lanes, card, withdrawn, dialled, claimed: None, tick_at, journal, meters };
        let meter = shared.meters.as_ref().map(|meters| meters.peer(&name));
        let (due, attended_at, handles) = (AtomicU64::new(u64::MAX), AtomicU64::new(0), AtomicUsize::new(0));
        Self { name, incarnation, first_card, state: Mutex::new(state), due, attended_at, handles, meter }
    }

    /// Reports an event to the initiator. Call [`Link::act`] once no lane is locked.
    fn report<R>(&self, shared: &Shared, event: impl FnOnce(&mut State, Time) -> R) -> R {
        let mut state = lock(&self.state);
        let now = shared.now();
        let result = event(&mut state, now);
        state.initiator.advance(now);
        if let Some(at) = state.initiator.next_tick(now).filter(|at| *at < state.tick_at) {
            state.tick_at = at;
            self.wake_by(shared, now, at);
        }
        result
    }

    fn wake_by(&self, shared: &Shared, now: Time, at: Time) {
        if self.due.fetch_min(nanos(at), SeqCst) > nanos(at) {
            shared.poller.wake_by(now, at);
        }
    }

    /// Carries out the initiator's actions.
    pub fn act(self: &Arc<Self>, shared: &Shared) {
        // Bulk that this thread sends itself waits until the other lanes' workers have been woken.
        let mut own_bulk = None;
        loop {
            let mut state = lock(&self.state);
            let Some(action) = state.initiator.poll() else {
                drop(state);
                let Some(lane) = own_bulk.take() else { return };
                send_now(shared, &lane);
                continue;
            };
            match action {
                Action::Send(id) => {
                    let Some(lane) = state.lanes.get(&id).cloned() else { continue };
                    let bulk = state.initiator.untaken_bytes(id) > ALWAYS_COPIED;
                    drop(state);
                    lane.custody.add_work();
                    match lane.custody.holder() {
                        _ if !bulk => send_now(shared, &lane),
                        Holder::Caller => own_bulk = Some(lane),
                        _ => lane.custody.rouse(&shared.poller),
                    }
                }
                // Under the lock, so that neither the transfer's end nor a deregistration of its memory comes first.
                Action::Zero(slices) => zero_destinations(&shared.table, &slices),
                Action::End(completion, outcome) => {
                    let is_last = own_bulk.is_none() && !state.initiator.has_actions();
                    drop(state);
                    let result = outcome.map_err(|(cause, effect)| Error::ended(&self.name, &cause, effect));
                    let now = shared.now();
                    if let Some(meter) = &self.meter {
                        meter.ended(now.saturating_sub(completion.submitted_at), result.is_err());
                    }
                    completion.end(result, now);
                    if is_last {
                        return;
                    }
                }
                // Under the lock, so that a later `Close` finds the lane.
                Action::Dial(id, route) => match self.dial(shared, &state.card, id, &route) {
                    Ok(lane) => _ = state.lanes.insert(id, lane),
                    Err(Broken(failure)) => {
                        drop(state);
                        self.closed(shared, id, failure);
                    }
                },
                Action::Close(id, failure) => {
                    let Some(lane) = state.lanes.get(&id).cloned() else { continue };
                    drop(state);
                    lane.close(shared, failure);
                }
                Action::Failed(route, failure) => {
                    let State { journal, initiator, .. } = &mut *state;
                    let Some(line) = journal.failed(&self.name, &route, &failure, initiator.pairs()) else { continue };
                    drop(state);
                    self.rail_meter(shared, &route).inspect(|meter| _ = meter.failovers.fetch_add(1, Relaxed));
                    line.log();
                }
                Action::Opened(id, route) => {
                    let State { journal, initiator, lanes, meters, .. } = &mut *state;
                    let meter = self.rail_meter(shared, &route).filter(|_| lanes.contains_key(&id));
                    meters.extend(meter.map(|meter| (id, meter)));
                    let line = journal.opened(&self.name, &route, initiator.pairs());
                    drop(state);
                    line.inspect(|line| line.log());
                }
            }
        }
    }

    fn rail_meter(&self, shared: &Shared, route: &Route) -> Option<Arc<RailMeter>> {
        Some(shared.meters.as_ref()?.rail(&self.name, route.transport, &route.local))
    }

    fn dial(
        self: &Arc<Self>,
        shared: &Shared,
        card: &Card,
        id: LaneId,
        route: &Route,
    ) -> std::result::Result<Arc<Lane>, Broken> {
        let rail = shared.roster.kind(route.transport).ok_or(std::io::Error::from(std::io::ErrorKind::Unsupported))?;
        Ok(Lane::start(shared, Arc::clone(rail), rail.dial(route, card)?, Some((Arc::clone(self), id, route)))?)
    }

    /// Starts a transfer, after waiting for room if the peer has its limit of them.
    pub fn submit(
        self: &Arc<Self>,
        shared: &Shared,
        mut job: Job,
        timeout: Duration,
        completion: &Arc<Completion>,
    ) -> Result<TransferId> {
        job.deadline = completion.submitted_at.saturating_add(timeout);
        loop {
            let submitted = self.report(shared, |state, now| {
                // Both are checked under the lock that closing and deregistering take to find what to cancel.
                shared.check_open()?;
                if let Some(memory) = completion.locals.revoked() {
                    return Err(stale(memory));
                }
                let has_room = state.initiator.active() < MAX_ACTIVE_TRANSFERS;
                if !has_room && job.idle_timeout.is_some() {
                    job.deadline = job.deadline.max(state.initiator.progressed_at().saturating_add(timeout));
                }
                if !has_room && now >= job.deadline {
                    return Err(Error::ended(&self.name, &Cause::TimedOut, Effect::Untouched));
                }
                Ok(has_room.then(|| state.initiator.submit(now, std::mem::take(&mut job), Arc::clone(completion))))
            });
            self.act(shared);
            match submitted? {
                Some(id) => return Ok(id),
                None => self.release(shared),
            }
            std::thread::sleep(SPIN);
        }
    }

    pub fn cancel(self: &Arc<Self>, shared: &Shared, id: TransferId) {
        self.report(shared, |state, now| state.initiator.cancel(now, id, Cause::Cancelled));
        self.act(shared);
    }

    /// Cancels the transfers that use a local region, and returns them.
    pub fn cancel_users_of(self: &Arc<Self>, shared: &Shared, region: RegionId) -> Vec<Arc<Completion>> {
        let users = self.report(shared, |state, now| {
            let users = state.initiator.transfers().filter(|(_, completion)| completion.locals.contains(region));
            let users: Vec<_> = users.map(|(id, completion)| (id, Arc::clone(completion))).collect();
            users.iter().rev().for_each(|(id, _)| state.initiator.cancel(now, *id, Cause::Deregistered(region)));
            users
        });
        self.act(shared);
        users.into_iter().map(|(_, completion)| completion).collect()
    }

    /// Ends every transfer and closes every lane.
    pub fn shut_down(self: &Arc<Self>, shared: &Shared) {
        self.report(shared, |state, now| state.initiator.shut_down(now));
        self.act(shared);
    }

    /// Does what has come due.
    pub fn tend(self: &Arc<Self>, shared: &Shared) {
        self.due.store(u64::MAX, SeqCst);
        self.take_back_if_left(shared);
        self.report(shared, |State { initiator, lanes, tick_at, .. }, now| {
            if now >= *tick_at {
                *tick_at = Time::MAX;
                initiator.tick(now, |id| lanes.get(&id).is_some_and(|lane| lane.path_works()));
            }
            self.wake_by(shared, now, *tick_at);
        });
        self.act(shared);
    }

    pub fn card(&self) -> Arc<Card> {
        Arc::clone(&lock(&self.state).card)
    }

    /// Takes in a card of the peer if it is newer than ours, and the address where the peer gave it.
    pub fn learn(&self, shared: &Shared, card: Arc<Card>, dialled: Option<SocketAddr>) {
        self.report(shared, |state, _| {
            if dialled.is_some() && state.dialled.is_none() {
                state.dialled = dialled;
                state.update_topology(shared);
            }
            if card.incarnation == self.incarnation && card.revision > state.card.revision {
                state.replace_card(shared, card);
            }
        });
    }

    pub fn rails_changed(self: &Arc<Self>, shared: &Shared) {
        self.report(shared, |state, _| state.update_topology(shared));
        self.act(shared);
    }

    pub fn take_requests(&self, lane: LaneId, out: &mut Vec<Request>) {
        lock(&self.state).initiator.take_requests(lane, out);
    }

    pub fn opened(&self, shared: &Shared, lane: LaneId) {
        self.report(shared, |state, now| state.initiator.opened(now, lane));
    }

    /// A lane has heard from the peer, and has these replies.
    pub fn replied(
        &self,
        shared: &Shared,
        lane: LaneId,
        mut replies: impl Iterator<Item = (u64, Reply, Vec<u8>)>,
    ) -> std::result::Result<(), WireError> {
        self.report(shared, |State { initiator, meters, .. }, now| {
            initiator.heard(now, lane);
            let meter = meters.get(&lane);
            replies.try_for_each(|(id, reply, body)| {
                let delivery = initiator.reply(now, lane, id, reply, &body)?;
                meter.inspect(|meter| meter.delivered(delivery));
                Ok(())
            })
        })
    }

    pub fn stored_up_to(&self, lane: LaneId, request: u64) {
        lock(&self.state).initiator.stored_up_to(lane, request);
    }

    pub fn faulted(&self, shared: &Shared, lane: LaneId, request: u64, status: Status) {
        self.report(shared, |state, now| state.initiator.faulted(now, lane, request, status));
    }

    pub fn closed(&self, shared: &Shared, lane: LaneId, failure: Failure) {
        self.report(shared, |state, now| {
            state.lanes.remove(&lane);
            if let Some(meter) = state.meters.remove(&lane).filter(|_| failure.kind != FailureKind::Retired) {
                meter.retries.fetch_add(state.initiator.unanswered(lane) as u64, Relaxed);
            }
            state.claimed.take_if(|(claimed, _)| *claimed == lane);
            state.initiator.closed(now, lane, failure);
            state.recall_withdrawn_rails(shared);
        });
    }
}

impl State {
    fn replace_card(&mut self, shared: &Shared, card: Arc<Card>) {
        self.withdrawn.splice(..0, self.card.rails.iter().cloned());
        let mut known: Vec<_> = card.rails.iter().map(|rail| rail.name.clone()).collect();
        self.withdrawn.retain(|rail| {
            let is_new = known.len() < MAX_RAILS && !known.contains(&rail.name);
            known.extend(is_new.then(|| rail.name.clone()));
            is_new
        });
        self.card = card;
        self.update_topology(shared);
    }

    /// With no lane left, the peer cannot tell us that a rail has come back, so we try them all.
    /// The next card that it gives us replaces this guess.
    fn recall_withdrawn_rails(&mut self, shared: &Shared) {
        if !self.withdrawn.is_empty() && self.initiator.pairs().iter().all(|pair| pair.up == 0) {
            let rails = self.card.rails.iter().cloned().chain(self.withdrawn.drain(..)).collect();
            self.card = Arc::new(Card { rails, revision: 0, ..Card::clone(&self.card) });
            self.update_topology(shared);
        }
    }

    fn update_topology(&mut self, shared: &Shared) {
        self.initiator.set_topology(&shared.roster.topology(&self.card, self.dialled));
    }
}

fn send_now(shared: &Shared, lane: &Arc<Lane>) {
    if lane.drive(shared, Reach::Send).is_none() {
        lane.custody.rouse(&shared.poller);
    }
}
