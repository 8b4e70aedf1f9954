//! An endpoint that any thread may drive, and that is closed and reopened when nothing else would stop a read.
//!
//! Whoever drives one of its lanes polls it for all of them, and wakes those that have work. When nobody does, its alarm
//! wakes a worker. Its lock may be taken while a lane's is held, and never the other way round.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use polyrail_proto::RegionId;

use super::alarm::Alarm;
use super::endpoint_state::{EndpointState, Tag, reopened};
use super::exit::close_at_exit;
use super::lane_state::LaneState;
use super::library::Domain;
use super::read_failures::ReadFailures;
use crate::base::driver::{Driver, DriverState};
use crate::base::poller::{Key, PolledDevice, Poller, Source};
use crate::base::sync::{lock, try_lock};

/// A drain gives up when the endpoint has been quiet this long, and at the latest after the second.
const QUIET: Duration = Duration::from_millis(10);
const LONGEST_DRAIN: Duration = Duration::from_millis(50);
/// For this long after a sleeping lane had traffic, a caller is not trusted to poll for it, since callers leave.
/// One with bulk under way is, because a second thread would only fight it for the endpoint.
const SHARED: Duration = Duration::from_millis(2);
/// Where it must be polled by the clock, the pause grows with its idleness between these.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];
/// Beyond this, sends that closed lanes left unfinished could crowd the living out of the device's queue.
const MOST_ABANDONED: usize = 512;

pub(super) struct SharedEndpoint {
    domain: Arc<dyn Domain>,
    poller: Arc<Poller>,
    slot: Mutex<Slot>,
}

#[derive(Default)]
struct Slot {
    /// Opened for its first lane.
    open: Option<Open>,
    /// The last endpoint's, since a failed read is often what closed that.
    read_failures: ReadFailures,
    closed: bool,
}

struct Open {
    alarm: Alarm,
    state: EndpointState,
    /// The lane whose thread last polled.
    polled_by: Option<(Tag, Arc<DriverState>)>,
    shared_until: Instant,
}

/// What a lane's thread does after a call, which decides who polls the endpoint next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// Its lane's driver, if that is a thread, goes on polling.
    Stay,
    Sleep,
}

impl SharedEndpoint {
    pub(super) fn new(domain: Arc<dyn Domain>, poller: Arc<Poller>) -> Arc<Self> {
        let port = Arc::new(Self { domain, poller, slot: Mutex::default() });
        close_at_exit(&port);
        port
    }

    /// Takes a lane on, and returns the endpoint's address.
    pub(super) fn admit(self: &Arc<Self>, tag: Tag, lane: Arc<DriverState>, dialled: bool) -> io::Result<Vec<u8>> {
        let mut slot = lock(&self.slot);
        if slot.open.is_none() && !slot.closed {
            let mut state = EndpointState::open(&self.domain)?;
            state.read_failures = std::mem::take(&mut slot.read_failures);
            let source = Source::Device(Arc::clone(self) as _);
            // SAFETY: the descriptor is the endpoint's, and `Open` drops the alarm first.
            let alarm = unsafe { Alarm::new(&self.poller, source, state.endpoint.descriptor()) }?;
            slot.open = Some(Open { alarm, state, polled_by: None, shared_until: Instant::now() });
        }
        let state = &mut slot.open.as_mut().ok_or_else(reopened)?.state;
        state.admit(tag, lane, dialled);
        Ok(state.endpoint.address().to_vec())
    }

    pub(super) fn connect(&self, tag: Tag, address: &[u8], far_tag: Tag) -> io::Result<()> {
        let mut slot = lock(&self.slot);
        if slot.open.as_mut().ok_or_else(reopened)?.state.connect(tag, address, far_tag)? {
            return Ok(());
        }
        self.reset(&mut slot, "reach a peer whose connection failed");
        Err(reopened())
    }

    /// Does a lane's work on the endpoint.
    pub(super) fn with<R>(
        &self,
        tag: Tag,
        next: Next,
        work: impl FnOnce(&mut EndpointState) -> io::Result<R>,
    ) -> io::Result<R> {
        let mut slot = lock(&self.slot);
        let open = slot.open.as_mut().ok_or_else(reopened)?;
        let (lane, active_at) = (open.state.lane(tag)?.driver.clone(), open.state.active_at);
        let result = work(&mut open.state);
        open.state.to_wake.retain(|other| *other != tag || lane.current() == Driver::Poller);
        open.wake_lanes();
        match (next, lane.current()) {
            (Next::Stay, Driver::Worker | Driver::Caller) => open.keep_polling(tag, lane),
            (Next::Stay, _) if open.state.active_at == active_at && open.state.backlog.is_empty() => {}
            _ => open.leave(tag),
        }
        self.reset_if_broken(&mut slot);
        result
    }

    /// Removes a lane. When it returns, none of that lane's reads can land. With `linger`, its last messages
    /// get a moment to leave.
    pub(super) fn remove_lane(&self, tag: Tag, linger: bool) {
        let mut slot = lock(&self.slot);
        let Some(open) = &mut slot.open else { return };
        let Ok(lane) = open.state.lane(tag) else { return };
        lane.queued.clear();
        let linger = linger && lane.failure.is_none();
        open.drain(|state| {
            let lane = &state.lanes[&tag];
            lane.reading == 0 && (!linger || (lane.outbox.is_empty() && lane.sending == 0))
        });
        if open.state.lanes[&tag].reading > 0 {
            return self.reset(&mut slot, "stop a closed lane's reads");
        }
        open.state.remove_lane(tag);
        let (abandoned, alone) = (open.state.abandoned_sends(), open.state.lanes.is_empty());
        if abandoned > MOST_ABANDONED || (alone && (abandoned > 0 || !open.state.orphans.is_empty())) {
            return self.reset(&mut slot, "drop what closed lanes left behind");
        }
        open.wake_lanes();
        open.leave(tag);
    }

    /// When it returns, the endpoint will not touch this revoked region again, once its key is closed.
    pub(super) fn forget(&self, region: RegionId) {
        let mut slot = lock(&self.slot);
        let Some(open) = &mut slot.open else { return };
        for (tag, lane) in &mut open.state.lanes {
            lane.unqueue(region);
            if lane.has_pulled() {
                open.state.to_wake.push(*tag);
            }
        }
        open.drain(|state| !state.reads_into(region) && !state.exports(region));
        let state = &mut open.state;
        let exported = state.orphans.remove(&region) || state.exports(region);
        if state.reads_into(region) || (exported && !self.domain.traits().keys_revoke) {
            return self.reset(&mut slot, "stop reads of a deregistered region");
        }
        for lane in state.lanes.values_mut() {
            lane.withdrawn.extend(lane.keys_sent.take(&region));
        }
        open.wake_lanes();
        open.watch();
    }

    pub(super) fn close(&self) {
        self.close_locked(&mut lock(&self.slot));
    }

    /// For an exit, which may have interrupted the very thread that holds the lock.
    pub(super) fn close_if_free(&self) {
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(1) {
            match try_lock(&self.slot) {
                Some(mut slot) => return self.close_locked(&mut slot),
                None => std::thread::yield_now(),
            }
        }
    }

    fn close_locked(&self, slot: &mut Slot) {
        slot.closed = true;
        slot.open.iter_mut().for_each(|open| open.drain(EndpointState::has_sent_all));
        self.reset(slot, "shut down");
    }

    fn reset_if_broken(&self, slot: &mut Slot) {
        if let Some(error) = slot.open.as_mut().and_then(|open| open.state.broken.take()) {
            log::warn!("an endpoint of {} failed: {error}", self.domain.traits().description);
            self.reset(slot, "recover");
        }
    }

    /// Closes the endpoint, and with it every lane. The next lane opens a new one.
    fn reset(&self, slot: &mut Slot, purpose: &str) {
        let Some(mut open) = slot.open.take() else { return };
        log::debug!("closing an endpoint with {} lanes to {purpose}", open.state.lanes.len());
        // Peers that still had reads here would have to close their endpoints in turn.
        open.drain(|state| state.lanes.values().all(|lane| lane.exports.is_empty()));
        open.state.to_wake.extend(open.state.lanes.keys());
        slot.read_failures = std::mem::take(&mut open.state.read_failures);
        open.wake_lanes();
    }
}

impl PolledDevice for SharedEndpoint {
    fn ready(&self, key: Key) -> Option<Key> {
        let mut slot = lock(&self.slot);
        let open = slot.open.as_mut()?;
        open.alarm.rang(key);
        let state = &mut open.state;
        for _ in 0..8 {
            if !state.poll() || !state.to_wake.is_empty() {
                break;
            }
        }
        let mut lanes = state.to_wake.iter().filter_map(|tag| Some((*tag, &state.lanes.get(tag)?.driver)));
        let taken = lanes.find(|(_, lane)| lane.current() == Driver::Poller && lane.take_for_worker());
        let taken = taken.map(|(tag, lane)| (tag, Arc::clone(lane)));
        let lane_key = taken.as_ref().map(|(_, lane)| lane.key);
        if let Some((tag, lane)) = taken {
            open.keep_polling(tag, lane);
        }
        open.wake_lanes();
        open.watch();
        self.reset_if_broken(&mut slot);
        lane_key
    }
}

impl Open {
    fn wake_lanes(&mut self) {
        let EndpointState { to_wake, lanes, .. } = &mut self.state;
        to_wake.dedup();
        for lane in to_wake.drain(..).filter_map(|tag| lanes.get(&tag)) {
            // The note of work reaches a lane that is just falling asleep.
            lane.driver.add_work();
            lane.driver.wake();
        }
    }

    /// A thread stays for this lane. One that carries bulk is likely to stay longer, so it goes on polling.
    fn keep_polling(&mut self, tag: Tag, lane: Arc<DriverState>) {
        let keeps_it = |(other, lane): &(Tag, Arc<DriverState>)| {
            *other == tag
                || (self.state.lanes.get(other).is_some_and(LaneState::has_bulk)
                    && matches!(lane.current(), Driver::Worker | Driver::Caller))
        };
        if !self.polled_by.as_ref().is_some_and(keeps_it) {
            self.polled_by = Some((tag, lane));
        }
    }

    /// No thread stays for this lane.
    fn leave(&mut self, tag: Tag) {
        self.polled_by.take_if(|(polling, _)| *polling == tag);
        self.shared_until = Instant::now() + SHARED;
        self.watch();
    }

    /// Makes sure that somebody polls when there is work.
    fn watch(&mut self) {
        let has_bulk = |tag| self.state.lanes.get(tag).is_some_and(LaneState::has_bulk);
        match self.polled_by.as_ref().map(|(tag, lane)| (tag, lane.current())) {
            Some((_, Driver::Worker)) => return,
            Some((tag, Driver::Caller)) if has_bulk(tag) || Instant::now() > self.shared_until => return,
            _ => {}
        }
        let state = &mut self.state;
        if !state.endpoint.may_sleep() {
            return self.alarm.ring_within(Duration::ZERO);
        }
        let blind = !self.alarm.arm() && !state.lanes.is_empty();
        if blind || state.needs_polling() {
            self.alarm.ring_within((state.active_at.elapsed() / 8).clamp(PAUSES[0], PAUSES[1]));
        }
    }

    /// Polls until `done`, or until waiting looks hopeless. No lane can start anything meanwhile, so healthy peers
    /// finish what they have.
    fn drain(&mut self, done: impl Fn(&EndpointState) -> bool) {
        let (state, started) = (&mut self.state, Instant::now());
        state.draining = true;
        while !done(state) {
            if !state.poll() {
                std::thread::yield_now();
            }
            if state.active_at.elapsed() > QUIET || started.elapsed() > LONGEST_DRAIN {
                break;
            }
        }
        state.draining = false;
        let held_back = state.lanes.iter().filter(|(_, lane)| !lane.queued.is_empty());
        state.backlog.extend(held_back.map(|(tag, _)| *tag));
    }
}
