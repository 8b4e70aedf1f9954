//! Running copies to and from files and GPUs on the pool, and giving up on those that hang.
//!
//! A system call on a hung disk cannot be cancelled. So once one copy is overdue its device counts as stalled, and lanes are
//! told to stop waiting: copies that have not started never will, and those that have are abandoned to their threads.
//! While an abandoned store runs, no other store to its device starts. So it can never land on a later write.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use polyrail_proto::Time;

use super::pool::{CopyPool, Task};
use crate::base::clock::Clock;
use crate::base::driver::DriverState;
use crate::base::logging::log_once;
use crate::base::poller::Poller;
use crate::base::sync::lock;
use crate::memory::medium::DeviceId;
use crate::memory::payload::Payload;

/// When a copy is overdue, on a device that has not shown itself to be slower.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_millis(250);
/// How often running copies are looked at.
pub(super) const STALL_CHECK: Duration = Duration::from_millis(50);
/// How long a device's slowness is remembered after its last slow copy.
const SLOWNESS_LASTS: Duration = Duration::from_secs(60);
/// Once this many copies hang, every device counts as stalled.
const MOST_RUNNING: usize = 64;

/// An engine's copies with files and GPUs on behalf of lanes.
pub(crate) struct Devices {
    pool: Arc<CopyPool>,
    poller: Arc<Poller>,
    clock: Clock,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    waiting: VecDeque<Ticket>,
    running: Vec<Running>,
    /// The timeouts of slow devices, and when each was set. Without them, such a device would finish no copy in time.
    /// The flag tells stores from loads, since a cache can make one quick while the other is slow.
    timeouts: HashMap<(DeviceId, bool), (Duration, Time)>,
}

struct Running {
    ticket: Ticket,
    started_at: Time,
    /// Its devices' timeout when it started.
    timeout: Duration,
    overdue: bool,
}

/// Names a copy that has been posted.
#[derive(Clone)]
pub(crate) struct Ticket(Arc<DeviceCopy>);

struct DeviceCopy {
    devices: Vec<DeviceId>,
    stores: bool,
    /// Who waits for it. Without a lane, it is never given up on.
    lane: Option<Arc<DriverState>>,
    /// It changes only while the state is locked too.
    phase: Mutex<Phase>,
}

enum Phase {
    Waiting(Work),
    Running,
    /// It runs, and nobody waits for it.
    Abandoned,
    Ended(Outcome),
}

enum Work {
    Staged(Box<Payload>),
    Other(Box<dyn FnOnce() + Send>),
}

/// How a copy ended for its lane.
pub(super) enum Outcome {
    Done(Box<Payload>),
    NeverStarted,
    /// It has done some or all of its work, and may not have finished.
    Abandoned,
}

impl Ticket {
    /// Whether it will touch no region again.
    pub fn is_quiet(&self) -> bool {
        matches!(*lock(&self.0.phase), Phase::Ended(_))
    }

    pub(super) fn take_outcome(&self) -> Option<Outcome> {
        match &mut *lock(&self.0.phase) {
            Phase::Waiting(_) | Phase::Running => None,
            Phase::Abandoned => Some(Outcome::Abandoned),
            Phase::Ended(outcome) => Some(std::mem::replace(outcome, Outcome::Abandoned)),
        }
    }

    fn is(&self, other: &Ticket) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn uses_any(&self, devices: &[DeviceId]) -> bool {
        self.0.devices.iter().any(|device| devices.contains(device))
    }

    /// Keeps it from starting, or abandons it if it has. Returns whether its lane was still waiting.
    fn give_up(&self) -> bool {
        let mut phase = lock(&self.0.phase);
        *phase = match *phase {
            Phase::Waiting(_) => Phase::Ended(Outcome::NeverStarted),
            Phase::Running => Phase::Abandoned,
            Phase::Abandoned | Phase::Ended(_) => return false,
        };
        true
    }

    fn wake_lane(&self) {
        if let Some(lane) = &self.0.lane {
            lane.wake_for_completion();
        }
    }
}

impl Devices {
    pub fn new(pool: &Arc<CopyPool>, poller: &Arc<Poller>, clock: Clock) -> Arc<Self> {
        Arc::new(Self { pool: Arc::clone(pool), poller: Arc::clone(poller), clock, state: Mutex::default() })
    }

    /// Loads or stores a staged payload, and wakes the lane when that has ended or been given up on.
    pub(super) fn post_staged(self: &Arc<Self>, payload: Payload, lane: &Arc<DriverState>) -> Ticket {
        let devices = payload.devices();
        let stores = payload.needs_store();
        let phase = Mutex::new(Phase::Waiting(Work::Staged(Box::new(payload))));
        self.post(DeviceCopy { devices, stores, lane: Some(Arc::clone(lane)), phase })
    }

    /// Runs `store` after any abandoned store to its device, however long that takes.
    pub fn post_store(self: &Arc<Self>, device: DeviceId, store: impl FnOnce() + Send + 'static) -> Ticket {
        let phase = Mutex::new(Phase::Waiting(Work::Other(Box::new(store))));
        self.post(DeviceCopy { devices: vec![device], stores: true, lane: None, phase })
    }

    fn post(self: &Arc<Self>, copy: DeviceCopy) -> Ticket {
        let ticket = Ticket(Arc::new(copy));
        let now = self.clock.now();
        let mut state = lock(&self.state);
        if state.is_hopeless(&ticket) {
            ticket.give_up();
            ticket.wake_lane();
        } else {
            state.waiting.push_back(ticket.clone());
            self.start_threads(&mut state, now);
            self.poller.wake_by(now, now + STALL_CHECK);
        }
        ticket
    }

    /// Keeps a copy from starting, or abandons it if it has.
    pub(super) fn give_up(&self, ticket: &Ticket) {
        let mut state = lock(&self.state);
        ticket.give_up();
        state.waiting.retain(|waiting| !waiting.is(ticket));
    }

    pub(super) fn has_abandoned_store(&self, devices: &[DeviceId]) -> bool {
        lock(&self.state).has_abandoned_store(devices)
    }

    /// The timer's part: finds the copies that are overdue, and gives up on all that wait for their devices.
    pub fn check(self: &Arc<Self>, now: Time) {
        let state = &mut *lock(&self.state);
        for running in &mut state.running {
            running.overdue |= now >= running.started_at + running.timeout;
        }
        let running = state.running.iter().map(|running| &running.ticket);
        for ticket in running.chain(&state.waiting).filter(|ticket| state.is_hopeless(ticket)) {
            if ticket.give_up() {
                ticket.wake_lane();
            }
        }
        state.waiting.retain(|ticket| !ticket.is_quiet());
        self.start_threads(state, now);
        if !state.waiting.is_empty() || state.running.iter().any(|running| !running.overdue) {
            self.poller.wake_by(now, now + STALL_CHECK);
        }
    }

    /// Gives each copy that may start a thread. If there is none, the timer tries again.
    fn start_threads(self: &Arc<Self>, state: &mut State, now: Time) {
        while let Some((ticket, work)) = state.start_next(self.copies_per_device(), now) {
            let runner = Arc::new(Runner { devices: Arc::clone(self), first: Mutex::new(Some((ticket, work))) });
            if let Err(error) = self.pool.spawn(Arc::clone(&runner) as _) {
                log_once!(warn, "copies with files and GPUs wait, since no thread can be started for them: {error}");
                let (ticket, work) = lock(&runner.first).take().expect("no thread has taken it");
                state.running.retain(|running| !running.ticket.is(&ticket));
                *lock(&ticket.0.phase) = Phase::Waiting(work);
                return state.waiting.push_front(ticket);
            }
        }
    }

    fn copies_per_device(&self) -> usize {
        self.pool.width().max(2)
    }

    /// Notes the end of a copy, and returns the next for its thread.
    fn finish(self: &Arc<Self>, ticket: &Ticket, payload: Box<Payload>) -> Option<(Ticket, Work)> {
        let now = self.clock.now();
        let mut state = lock(&self.state);
        let at = state.running.iter().position(|running| running.ticket.is(ticket)).expect("it was running");
        let ended = state.running.swap_remove(at);
        state.learn_timeout(&ended, now);
        let mut phase = lock(&ticket.0.phase);
        let is_awaited = matches!(*phase, Phase::Running);
        *phase = Phase::Ended(if is_awaited { Outcome::Done(payload) } else { Outcome::Abandoned });
        drop(phase);
        let next = state.start_next(self.copies_per_device(), now);
        self.start_threads(&mut state, now);
        drop(state);
        if is_awaited {
            ticket.wake_lane();
        }
        next
    }
}

impl State {
    /// Whether a lane should stop waiting for this copy.
    fn is_hopeless(&self, ticket: &Ticket) -> bool {
        let mut overdue = self.running.iter().filter(|running| running.overdue);
        let is_stalled = overdue.clone().count() >= MOST_RUNNING
            || overdue.any(|running| running.ticket.uses_any(&ticket.0.devices));
        is_stalled && ticket.0.lane.is_some()
    }

    fn has_abandoned_store(&self, devices: &[DeviceId]) -> bool {
        let mut stores = self.running.iter().map(|running| &running.ticket).filter(|ticket| ticket.0.stores);
        stores.any(|ticket| ticket.uses_any(devices) && matches!(*lock(&ticket.0.phase), Phase::Abandoned))
    }

    /// Marks the oldest copy that may start as running, and returns its work.
    fn start_next(&mut self, per_device: usize, now: Time) -> Option<(Ticket, Work)> {
        if self.running.len() >= MOST_RUNNING {
            return None;
        }
        let may_start = |ticket: &Ticket| {
            let DeviceCopy { devices, stores, .. } = &*ticket.0;
            let rivals = self.running.iter().filter(|running| running.ticket.uses_any(devices));
            rivals.count() < per_device && !(*stores && self.has_abandoned_store(devices))
        };
        let ticket = self.waiting.remove(self.waiting.iter().position(may_start)?)?;
        let Phase::Waiting(work) = std::mem::replace(&mut *lock(&ticket.0.phase), Phase::Running) else {
            unreachable!("only copies that wait are queued")
        };
        let timeout = self.timeout(&ticket, now);
        self.running.push(Running { ticket: ticket.clone(), started_at: now, timeout, overdue: false });
        Some((ticket, work))
    }

    fn timeout(&self, ticket: &Ticket, now: Time) -> Duration {
        let learnt = ticket.0.devices.iter().filter_map(|device| self.timeouts.get(&(*device, ticket.0.stores)));
        let recent = learnt.filter(|(_, set_at)| now < *set_at + SLOWNESS_LASTS);
        recent.map(|(timeout, _)| *timeout).max().unwrap_or(STALL_TIMEOUT)
    }

    /// Quick copies teach nothing, since slow ones may go on among them.
    fn learn_timeout(&mut self, ended: &Running, now: Time) {
        let needed = needed_timeout(ended.timeout, now.saturating_sub(ended.started_at));
        if needed <= STALL_TIMEOUT {
            return;
        }
        self.timeouts.retain(|_, (_, set_at)| now < *set_at + SLOWNESS_LASTS);
        for device in &ended.ticket.0.devices {
            let known = self.timeouts.entry((*device, ended.ticket.0.stores)).or_insert((needed, now));
            if needed >= known.0 {
                *known = (needed, now);
            }
        }
    }
}

/// Twice what a copy took, but at most twice the timeout that it had. So one hang does not hide the next, however many
/// copies were caught in it.
fn needed_timeout(had: Duration, took: Duration) -> Duration {
    2 * took.min(had)
}

/// Runs one copy on a thread of the pool, and then any that were waiting for it.
struct Runner {
    devices: Arc<Devices>,
    first: Mutex<Option<(Ticket, Work)>>,
}

impl Task for Runner {
    fn run(self: Arc<Self>) {
        let mut next = lock(&self.first).take();
        while let Some((ticket, work)) = next {
            let payload = match work {
                Work::Staged(mut payload) => {
                    payload.copy_with_devices();
                    payload
                }
                Work::Other(store) => {
                    store();
                    Box::default()
                }
            };
            next = self.devices.finish(&ticket, payload);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISK: DeviceId = DeviceId::File { file_system: 1, inode: 1 };

    fn ticket(stores: bool) -> Ticket {
        Ticket(Arc::new(DeviceCopy { devices: vec![DISK], stores, lane: None, phase: Mutex::new(Phase::Running) }))
    }

    /// Runs some stores side by side from `start`, and returns the timeout after them.
    fn store(state: &mut State, count: usize, start: Time, took: Duration) -> Duration {
        let timeout = state.timeout(&ticket(true), start);
        for _ in 0..count {
            let ended = Running { ticket: ticket(true), started_at: start, timeout, overdue: false };
            state.learn_timeout(&ended, start + took);
        }
        state.timeout(&ticket(true), start + took)
    }

    #[test]
    fn a_slow_device_earns_a_longer_timeout_step_by_step_and_loses_it_in_time() {
        let (mut state, slow) = (State::default(), Duration::from_secs(3));
        assert_eq!(store(&mut state, 8, Time::ZERO, slow), 2 * STALL_TIMEOUT, "one hang doubles it once");
        let learnt = (1..6).map(|round| store(&mut state, 1, slow * round, slow)).max();
        assert_eq!(learnt, Some(2 * slow));
        assert_eq!(store(&mut state, 100, 6 * slow, Duration::ZERO), 2 * slow, "quick stores do not undo it");
        assert_eq!(state.timeout(&ticket(false), 6 * slow), STALL_TIMEOUT, "loads have their own");
        assert_eq!(state.timeout(&ticket(true), 6 * slow + SLOWNESS_LASTS), STALL_TIMEOUT);
    }
}
