//! Receivers as rates and counters, around the real planner.

use std::time::Duration;

use polyrail_weights::internal::{Chain, Joining, Orders, Reach, Report};

const TICK: f64 = 0.01;
/// Chunks a second on a usual link: 200 Mbit/s.
pub const RATE: f64 = 100.0;
const WITHIN_HOST: f64 = 100.0 * RATE;
/// Seconds that it takes to start reading from another upstream, and to give up on one that is gone or silent.
const CONNECTING: f64 = 0.02;
const NOTICING_EXIT: f64 = 0.15;
const NOTICING_SILENCE: f64 = 0.9;
const LONGEST_STAY: f64 = 1.5;
const STALL: f64 = 0.4;

#[derive(Clone, Debug)]
pub struct Receiver {
    /// Receivers of one host share its links, whose rates are those of the receiver with the host's number.
    pub host: usize,
    pub down: f64,
    pub up: f64,
    pub reach: Reach,
    /// Nobody can connect to it, which it does not know.
    pub is_firewalled: bool,
    /// It can connect to the source alone.
    pub is_confined: bool,
    pub starts_at: f64,
    /// Chunks that an earlier attempt left.
    pub resumes_at: f64,
    pub dies_at: f64,
    /// From then on it reports and serves, but stores nothing more.
    pub hangs_at: f64,
    /// The same, but only for a moment.
    pub stalls_at: f64,
}

impl Receiver {
    pub fn on(host: usize) -> Self {
        Self {
            host,
            down: RATE,
            up: RATE,
            reach: Reach::Anyone,
            is_firewalled: false,
            is_confined: false,
            starts_at: 0.0,
            resumes_at: 0.0,
            dies_at: f64::INFINITY,
            hangs_at: f64::INFINITY,
            stalls_at: f64::INFINITY,
        }
    }

    pub fn should_finish(&self) -> bool {
        self.dies_at.min(self.hangs_at).is_infinite()
    }
}

#[derive(Clone, Default)]
struct State {
    has_joined: bool,
    has_left: bool,
    done: f64,
    orders: Orders,
    parent: Option<u64>,
    ordered_at: f64,
    unanswered_since: Option<f64>,
    failed: Option<u64>,
    next_report: f64,
    finished_at: Option<f64>,
}

#[derive(Debug)]
pub struct Outcome {
    /// When each finished.
    pub times: Vec<Option<f64>>,
    /// In copies of the data.
    pub source_sent: f64,
    pub entered_hosts: f64,
}

impl Outcome {
    pub fn last(&self, is_counted: impl Fn(usize) -> bool) -> f64 {
        let counted = self.times.iter().enumerate().filter(|(index, _)| is_counted(*index));
        counted
            .map(|(index, time)| time.unwrap_or_else(|| panic!("receiver {index} never finished")))
            .fold(0.0, f64::max)
    }
}

struct World<'a> {
    receivers: &'a [Receiver],
    states: Vec<State>,
    chain: Chain,
    chunks: f64,
    source_rate: f64,
    now: f64,
    source_sent: f64,
    entered_hosts: f64,
}

/// Runs until all that should finish have, or for `limit` seconds. The seed jitters rates and reports.
pub fn run(seed: u64, receivers: &[Receiver], chunks: u64, source_rate: f64, limit: f64) -> Outcome {
    let random = &mut fastrand::Rng::with_seed(seed);
    let (states, chain, chunks) = (vec![State::default(); receivers.len()], Chain::new(chunks), chunks as f64);
    let mut world =
        World { receivers, states, chain, chunks, source_rate, now: 0.0, source_sent: 0.0, entered_hosts: 0.0 };
    let is_over =
        |world: &World| receivers.iter().zip(&world.states).all(|(it, state)| !it.should_finish() || state.has_left);
    while world.now < limit && !is_over(&world) {
        (0..receivers.len()).for_each(|index| world.talk(index, random));
        world.plan();
        world.move_chunks(random);
        world.now += TICK;
    }
    let times = world.states.iter().map(|state| state.finished_at).collect();
    Outcome { times, source_sent: world.source_sent / chunks, entered_hosts: world.entered_hosts / chunks }
}

impl World<'_> {
    fn is_running(&self, index: usize) -> bool {
        self.states[index].has_joined && !self.states[index].has_left && self.now < self.receivers[index].dies_at
    }

    fn talk(&mut self, index: usize, random: &mut fastrand::Rng) {
        let (receiver, is_running) = (&self.receivers[index], self.is_running(index));
        let (state, id, now) = (&mut self.states[index], index as u64, Duration::from_secs_f64(self.now));
        if !state.has_joined && self.now >= receiver.starts_at {
            let joining = Joining { host: receiver.host as u64, reach: receiver.reach, is_beside_source: false };
            self.chain.join(now, id, joining, Report::default());
            *state =
                State { has_joined: true, done: receiver.resumes_at, ordered_at: f64::INFINITY, ..State::default() };
        } else if is_running && self.now >= state.next_report {
            state.next_report = self.now + self.chain.report_interval().as_secs_f64() * (0.8 + 0.4 * random.f64());
            if state.orders.parent != state.parent || state.ordered_at.is_infinite() {
                (state.parent, state.ordered_at) = (state.orders.parent, self.now);
                (state.failed, state.unanswered_since) = (None, None);
            }
            if state.finished_at.is_some_and(|at| state.orders.may_leave || self.now > at + LONGEST_STAY) {
                state.has_left = true;
                return self.chain.leave(id);
            }
            let (done, moved) = (state.done as u64, (state.done - receiver.resumes_at) as u64);
            self.chain.report(now, id, Report { at: now, done, moved, failed: state.failed });
        }
    }

    fn plan(&mut self) {
        if !self.chain.plan(Duration::from_secs_f64(self.now)) {
            return;
        }
        let mut children = vec![Vec::new(); self.receivers.len() + 1];
        for (id, orders) in self.chain.orders() {
            self.states[id as usize].orders = orders;
            children[orders.parent.map_or(self.receivers.len(), |parent| parent as usize)].push(id as usize);
        }
        let (mut reached, mut open) = (0, vec![self.receivers.len()]);
        while let Some(parent) = open.pop() {
            reached += children[parent].len();
            open.extend(&children[parent]);
        }
        assert_eq!(reached, self.chain.orders().count(), "at {} s, some parents lead to no source", self.now);
    }

    /// The host that it reads from, or `None` for the source, and how many chunks it could read from there.
    fn upstream(&mut self, index: usize) -> Option<(Option<usize>, f64)> {
        let (receiver, state) = (&self.receivers[index], &self.states[index]);
        let is_stuck = self.now >= receiver.hangs_at || (0.0..STALL).contains(&(self.now - receiver.stalls_at));
        let is_idle = state.finished_at.is_some() || state.failed.is_some() || is_stuck;
        if !self.is_running(index) || is_idle || self.now < state.ordered_at + CONNECTING {
            return None;
        }
        let Some(parent) = state.parent.map(|id| id as usize) else { return Some((None, self.chunks - state.done)) };
        let other = &self.receivers[parent];
        let is_remote = other.host != receiver.host;
        assert!(other.reach == Reach::Anyone || (other.reach == Reach::OwnHost && !is_remote), "{parent} cannot serve");
        let noticing = match self.is_running(parent) {
            true if is_remote && (other.is_firewalled || receiver.is_confined) => NOTICING_SILENCE,
            true => return Some((Some(other.host), (self.states[parent].done.floor() - state.done).max(0.0))),
            false => NOTICING_EXIT,
        };
        let state = &mut self.states[index];
        if self.now >= *state.unanswered_since.get_or_insert(self.now) + noticing {
            state.failed = state.parent;
        }
        None
    }

    fn move_chunks(&mut self, random: &mut fastrand::Rng) {
        let mut gains = vec![0.0; self.receivers.len()];
        let mut flows = Vec::new();
        for (index, gain) in gains.iter_mut().enumerate() {
            match self.upstream(index) {
                Some((from, ready)) if from == Some(self.receivers[index].host) => {
                    *gain = ready.min(WITHIN_HOST * TICK)
                }
                Some((from, ready)) if ready > 0.0 => flows.push((index, from, ready)),
                _ => {}
            }
        }
        // Each downlink is shared, and then each uplink.
        let host = |flow: &Flow| self.receivers[flow.0].host;
        share(&mut flows, host, |flow| self.receivers[host(flow)].down * TICK * (0.98 + 0.04 * random.f64()));
        share(&mut flows, |flow| flow.1, |flow| flow.1.map_or(self.source_rate, |host| self.receivers[host].up) * TICK);
        for (index, from, chunks) in flows {
            gains[index] = chunks;
            self.entered_hosts += chunks;
            self.source_sent += if from.is_none() { chunks } else { 0.0 };
        }
        for (state, gain) in self.states.iter_mut().zip(gains).filter(|(state, _)| state.has_joined) {
            state.done += gain;
            if state.done > self.chunks - 1e-6 {
                state.done = self.chunks;
                state.finished_at.get_or_insert(self.now);
            }
        }
    }
}

/// A receiver, the host that it reads from, and how many chunks it gets in this tick.
type Flow = (usize, Option<usize>, f64);

/// Cuts the flows of each link to equal shares of its capacity. What one does not need goes to the others.
fn share<K: Ord>(flows: &mut [Flow], link: impl Fn(&Flow) -> K, mut capacity: impl FnMut(&Flow) -> f64) {
    flows.sort_by(|a, b| link(a).cmp(&link(b)).then(a.2.total_cmp(&b.2)));
    for sharers in flows.chunk_by_mut(|a, b| link(a) == link(b)) {
        let (mut left, count) = (capacity(&sharers[0]), sharers.len());
        for (index, flow) in sharers.iter_mut().enumerate() {
            flow.2 = flow.2.min(left / (count - index) as f64);
            left -= flow.2;
        }
    }
}
