//! Who reads from whom, among receivers that want the same chunks.
//!
//! The receivers are kept in one order, and each one's parent is the nearest before it that can serve it. So there is
//! no circle, and every uplink carries the bytes once. Those that are further on come first. Among those that are about
//! level, the faster come first, and those that cannot relay come last.
//!
//! Only a host's first receiver, its leader, is part of the chain. The others there read from it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::rates::{Report, SPANS, Windows};
use super::speeds::{Finding, Situation, Speeds};

/// Seconds of silence after which a receiver is nobody's parent, and after which it is forgotten.
const SILENT: f64 = 1.0;
const FORGOTTEN: f64 = 10.0;
/// Seconds for which a host that did not answer relays nothing: if it has relayed before, and if it never has.
const BRIEF_BAR: f64 = 5.0;
const LONG_BAR: f64 = 60.0;
/// After this many parents in a row that live but do not answer it, it is the child that cannot connect.
const MOST_COMPLAINTS: usize = 3;
/// Seconds that a new parent gets before its child's rate counts.
const SETTLING: f64 = 0.1;
/// Seconds in which a child that gets nothing from a new parent would have complained, if that were the reason.
const CONNECTING: f64 = 1.5;
/// Receivers are about level within this many seconds at the chain's pace, or this many chunks.
const LEVEL_SECONDS: f64 = 2.0;
const LEVEL_CHUNKS: u64 = 64;
/// The most seconds that a receiver waits for a slow parent to catch up with it.
const LONGEST_WAIT: f64 = 0.5;
/// A receiver that has finished stays for a child that is this many seconds from its end.
const NEARLY_DONE: f64 = 1.0;
/// Progress alone changes the order only slowly.
const PLAN_INTERVAL: f64 = 0.1;

/// Who can read from a receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// It accepts no connection.
    Nobody,
    /// It admits only its own machine.
    OwnHost,
    /// As far as it knows.
    Anyone,
}

/// What a receiver says of itself when it joins.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Joining {
    /// Equal for receivers that share their NICs.
    pub host: u64,
    /// Who can read from it.
    pub reach: Reach,
    /// The sources are on its own host, so it needs no relay, and its uplink is theirs.
    pub is_beside_source: bool,
}

/// What a receiver is to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    /// `None` to read from the sources.
    pub parent: Option<u64>,
    /// The report that these orders follow from said that it has finished, and it has no child.
    pub may_leave: bool,
}

struct Member {
    joining: Joining,
    report: Report,
    heard_at: f64,
    orders: Orders,
    /// When its parent last changed, and how much it had read by then.
    placed: (f64, u64),
    windows: Windows,
    /// These start again whenever it may have had to wait for its parent.
    busy_windows: Windows,
    /// How far on it is, but no further than a parent that it is waiting for.
    position: u64,
    /// It reads across the network.
    is_leader: bool,
    /// How many leaders read from it.
    children: usize,
    goes_last: bool,
    /// Until then it serves nobody, not even on its own host.
    barred_until: f64,
    /// The parents that have not answered it since one last did, and when.
    complaints: Vec<(u64, f64)>,
    /// Until then it reads from the sources.
    alone_until: f64,
}

#[derive(Default)]
struct Host {
    has_relayed: bool,
    barred_until: f64,
}

/// The receivers of one sequence of chunks.
pub struct Chain {
    chunks: u64,
    members: BTreeMap<u64, Member>,
    order: Vec<u64>,
    hosts: HashMap<u64, Host>,
    speeds: Speeds,
    /// The first leader that has not finished.
    first: Option<u64>,
    readers_of_source: usize,
    moved: u64,
    next_plan: f64,
}

impl Chain {
    /// A chain with no receivers yet.
    pub fn new(chunks: u64) -> Self {
        Self {
            chunks,
            members: BTreeMap::new(),
            order: Vec::new(),
            hosts: HashMap::new(),
            speeds: Speeds::default(),
            first: None,
            readers_of_source: 0,
            moved: 0,
            next_plan: 0.0,
        }
    }

    /// How often receivers should report. A long chain asks less often, which bounds the tracker's load.
    pub fn report_interval(&self) -> Duration {
        Duration::from_millis(25).max(Duration::from_micros(100) * self.members.len() as u32)
    }

    /// Rises while any receiver reads, which tells one that is waiting its turn that the chain is alive.
    pub fn moved(&self) -> u64 {
        self.moved
    }

    /// Every receiver, with its orders as of the last [plan](Chain::plan).
    pub fn orders(&self) -> impl Iterator<Item = (u64, Orders)> {
        self.members.iter().map(|(id, member)| (*id, member.orders))
    }

    /// Adds a receiver, which has orders after the next plan. One that is known already starts afresh.
    pub fn join(&mut self, now: Duration, id: u64, joining: Joining, report: Report) {
        let now = now.as_secs_f64();
        let member = Member {
            joining,
            report,
            heard_at: now,
            orders: Orders::default(),
            placed: (now, report.moved),
            windows: Windows::default(),
            busy_windows: Windows::default(),
            position: report.done,
            is_leader: false,
            children: 0,
            goes_last: false,
            barred_until: 0.0,
            complaints: Vec::new(),
            alone_until: 0.0,
        };
        if self.members.insert(id, member).is_none() {
            self.order.push(id);
        }
        self.hosts.entry(joining.host).or_default();
        self.next_plan = 0.0;
    }

    /// Removes a receiver.
    pub fn leave(&mut self, id: u64) {
        self.members.remove(&id);
        self.next_plan = 0.0;
    }

    /// Takes a receiver's report.
    pub fn report(&mut self, now: Duration, id: u64, report: Report) {
        let now = now.as_secs_f64();
        let Some(member) = self.members.get_mut(&id) else { return };
        let report = Report { done: report.done.min(self.chunks), ..report };
        let before = std::mem::replace(&mut member.report, report);
        member.heard_at = now;
        self.moved = self.moved.wrapping_add(report.moved.saturating_sub(before.moved));
        let (parent, is_leader, is_settled) =
            (member.orders.parent, member.is_leader, now >= member.placed.0 + SETTLING);

        if report.done == self.chunks {
            if before.done < self.chunks {
                self.next_plan = 0.0;
            }
        } else if let Some(parent) = parent.filter(|parent| report.failed == Some(*parent)) {
            self.complain(now, id, parent);
        } else if is_leader && is_settled {
            if let Some(parent) = parent.filter(|_| report.moved > before.moved) {
                member.complaints.clear();
                if let Some(host) = self.members.get(&parent).and_then(|it| self.hosts.get_mut(&it.joining.host)) {
                    host.has_relayed = true;
                }
            }
            self.measure(now, id);
        }
    }

    fn complain(&mut self, now: f64, id: u64, parent: u64) {
        self.next_plan = 0.0;
        let own_host = self.members[&id].joining.host;
        let Some(accused) = self.members.get_mut(&parent) else { return };
        if accused.joining.host == own_host {
            accused.barred_until = now + BRIEF_BAR;
        } else if let Some(host) = self.hosts.get_mut(&accused.joining.host) {
            host.barred_until = now + if host.has_relayed { BRIEF_BAR } else { LONG_BAR };
        }

        let mut complaints = self.members[&id].complaints.clone();
        let lives = |&(other, at): &(u64, f64)| self.members.get(&other).is_some_and(|it| it.heard_at > at);
        complaints.retain(|complaint| complaint.0 != parent && lives(complaint));
        complaints.push((parent, now));
        let is_at_fault = complaints.len() >= MOST_COMPLAINTS;
        if is_at_fault {
            for (pardoned, _) in complaints.drain(..) {
                self.hosts.entry(self.members[&pardoned].joining.host).or_default().barred_until = 0.0;
            }
        }
        if let Some(member) = self.members.get_mut(&id) {
            member.complaints = complaints;
            member.alone_until = if is_at_fault { now + LONG_BAR } else { 0.0 };
        }
    }

    fn measure(&mut self, now: f64, id: u64) {
        let Member { joining, report, orders, placed, .. } = self.members[&id];
        let parent = orders.parent.and_then(|parent| self.members.get(&parent));
        let situation = Situation {
            host: joining.host,
            upstream: parent.map(|parent| parent.joining.host),
            sharers: parent.map_or(self.readers_of_source, |parent| parent.children).max(1),
            is_first: self.first == Some(id),
            backlog: parent.map_or(self.chunks, |parent| parent.report.done).saturating_sub(report.done),
            left: self.chunks - report.done,
            staleness: 2.0 * self.report_interval().as_secs_f64(),
        };
        // The reads that were under way at its last parent prove nothing about this one.
        let is_connected = report.moved > placed.1 + 3 || now >= placed.0 + CONNECTING;
        for span in 0..SPANS.len() {
            let (pace, Some(member)) = (self.speeds.pace(span), self.members.get_mut(&id)) else { return };
            if situation.backlog == 0 || !is_connected {
                member.busy_windows = Windows::default();
            }
            // Nobody can be compared with the pace before the first receiver has set it.
            let busy = member.busy_windows.sample(span, &report, pace, pace > 0.0);
            let any = member.windows.sample(span, &report, pace, pace > 0.0 || situation.is_first);
            let mut finding = busy.map_or(Finding::Nothing, |sample| self.speeds.judge(now, &situation, sample));
            if let (Finding::Nothing, Some(sample)) = (finding, any) {
                finding = self.speeds.observe(now, &situation, sample);
            }
            if finding != Finding::Nothing {
                self.next_plan = 0.0;
                for (other, member) in &mut self.members {
                    let is_tried = finding == Finding::Trial && member.joining.host == joining.host;
                    let is_slow = finding == Finding::Slow && *other == id;
                    member.goes_last |= is_tried || is_slow;
                    if is_slow {
                        // What it did before it slowed down must not clear it.
                        (member.windows, member.busy_windows) = Default::default();
                    }
                }
                return;
            }
        }
    }

    /// Gives every receiver its orders, if anything calls for that. Returns whether it did.
    pub fn plan(&mut self, now: Duration) -> bool {
        let now = now.as_secs_f64();
        if now < self.next_plan {
            return false;
        }
        self.next_plan = now + PLAN_INTERVAL;
        self.forget_the_absent(now);
        self.sort(now);
        self.choose_parents(now);
        true
    }

    fn forget_the_absent(&mut self, now: f64) {
        self.members.retain(|_, member| now < member.heard_at + FORGOTTEN);
        if self.order.len() > self.members.len() {
            let mut listed = HashSet::new();
            self.order.retain(|id| self.members.contains_key(id) && listed.insert(*id));
            let present: HashSet<u64> = self.members.values().map(|it| it.joining.host).collect();
            self.hosts.retain(|host, _| present.contains(host));
            self.speeds.keep_hosts(|host| present.contains(&host));
        }
    }

    fn serves_own_host(&self, now: f64, member: &Member) -> bool {
        let is_heard = now < member.heard_at + SILENT + 4.0 * self.report_interval().as_secs_f64();
        member.joining.reach != Reach::Nobody && is_heard && now >= member.barred_until
    }

    fn serves_other_hosts(&self, now: f64, member: &Member) -> bool {
        let is_barred = self.hosts.get(&member.joining.host).is_some_and(|host| now < host.barred_until);
        member.joining.reach == Reach::Anyone && !is_barred && self.serves_own_host(now, member)
    }

    fn sort(&mut self, now: f64) {
        let level = LEVEL_CHUNKS.max((LEVEL_SECONDS * self.speeds.pace(0)) as u64);
        let mut order = std::mem::take(&mut self.order);
        for id in &order {
            let parent = self.members[id].orders.parent.and_then(|parent| self.members.get(&parent));
            let bound = parent.map_or(u64::MAX, |parent| parent.position);
            let Some(member) = self.members.get_mut(id) else { continue };
            // A receiver seems to be ahead of its parent when their reports cross, and is so after it has been sent to
            // the end. Only one that had the chunks already should overtake.
            let Report { done, moved, .. } = member.report;
            let overtakes = done > moved && done > bound.saturating_add(level);
            member.position = if overtakes || done == self.chunks { done } else { done.min(bound) };
        }
        order.sort_by_cached_key(|id| Reverse(self.members[id].position));
        let is_level = |a: &u64, b: &u64| self.members[a].position - self.members[b].position <= level;
        for group in order.chunk_by_mut(is_level) {
            group.sort_by_cached_key(|id| {
                let member = &self.members[id];
                // The bits of a positive number are in its order.
                let speed = Reverse(self.speeds.limit(member.joining.host).to_bits());
                (member.report.done < self.chunks, !self.serves_other_hosts(now, member), speed, member.goes_last)
            });
        }
        self.order = order;
    }

    fn choose_parents(&mut self, now: f64) {
        // Those so far that can serve other hosts, with their limits, and those that serve their own.
        let mut relays: Vec<(u64, f64)> = Vec::new();
        let mut leaders: HashMap<u64, u64> = HashMap::new();
        let mut chosen = Vec::with_capacity(self.order.len());
        for id in &self.order {
            let member = &self.members[id];
            let Joining { host, is_beside_source, .. } = member.joining;
            if member.report.done == self.chunks || is_beside_source {
                chosen.push((*id, None, false));
                continue;
            }
            let relay = || relays.iter().rfind(|(id, limit)| self.suits(member, *id, *limit)).map(|(id, _)| *id);
            let parent = match now < member.alone_until {
                true => None,
                false => self.finished_parent(now, member).or(leaders.get(&host).copied()).or_else(relay),
            };
            let is_leader = parent.is_none_or(|parent| self.members[&parent].joining.host != host);
            if self.serves_own_host(now, member) {
                leaders.entry(host).or_insert(*id);
            }
            if is_leader && self.serves_other_hosts(now, member) {
                relays.push((*id, self.speeds.limit(host)));
            }
            chosen.push((*id, parent, is_leader));
        }
        self.give_orders(now, &chosen);
    }

    /// Whether a relay with this limit is a good parent. A slow one that is far behind is not: a child that only seemed
    /// slower would wait long for it, and could not show its speed meanwhile.
    fn suits(&self, child: &Member, relay: u64, limit: f64) -> bool {
        let lead = child.report.done.saturating_sub(self.members[&relay].report.done);
        self.speeds.is_well_served(child.joining.host, limit) && lead as f64 <= LONGEST_WAIT * limit
    }

    /// A parent that has finished keeps a child that soon will, and takes no other.
    fn finished_parent(&self, now: f64, child: &Member) -> Option<u64> {
        let (id, parent) = self.members.get_key_value(&child.orders.parent?)?;
        let left = (self.chunks - child.report.done) as f64;
        let is_nearly_done =
            self.speeds.pace(0) == 0.0 || left <= NEARLY_DONE * self.speeds.expected(child.joining.host);
        let serves = match parent.joining.host == child.joining.host {
            true => self.serves_own_host(now, parent),
            false => self.serves_other_hosts(now, parent),
        };
        (parent.report.done == self.chunks && is_nearly_done && serves).then_some(*id)
    }

    /// `chosen` has each receiver in order, with its parent and whether it is a leader.
    fn give_orders(&mut self, now: f64, chosen: &[(u64, Option<u64>, bool)]) {
        for &(id, parent, is_leader) in chosen {
            let Some(member) = self.members.get_mut(&id) else { continue };
            if member.orders.parent != parent {
                member.placed = (now, member.report.moved);
                (member.windows, member.busy_windows) = Default::default();
            }
            member.orders = Orders { parent, may_leave: member.report.done == self.chunks };
            (member.is_leader, member.children, member.goes_last) = (is_leader, 0, false);
        }
        self.first = chosen.iter().find(|(_, _, is_leader)| *is_leader).map(|(id, ..)| *id);
        self.readers_of_source = 0;
        for &(_, parent, is_leader) in chosen {
            match parent.and_then(|parent| self.members.get_mut(&parent)) {
                Some(parent) => {
                    parent.orders.may_leave = false;
                    parent.children += usize::from(is_leader);
                }
                None => self.readers_of_source += usize::from(is_leader),
            }
        }
    }
}
