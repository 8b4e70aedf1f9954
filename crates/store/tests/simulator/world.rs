//! The simulated cluster, its clock and its queue of events.

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::time::Duration;

use fastrand::Rng;
use polyrail_store::internal::{Durable, RecordLimits};

use crate::checker::Checker;
use crate::client::Client;
use crate::faults::Fault;
use crate::holder::Holder;
use crate::losses::Losses;
use crate::master::{Disk, Master};
use crate::network::{Link, Way};
use crate::revivals::Revivals;
use crate::transfer::Transfer;

/// Microseconds.
pub type Time = u64;
pub const MILLISECOND: Time = 1000;
pub const SECOND: Time = 1000 * MILLISECOND;
pub const TICK: Time = 100 * MILLISECOND;
/// The silence after which clients and holders hang up on a master.
pub const PATIENCE: Time = 900 * MILLISECOND;
const FAULTS_END: Time = 12 * SECOND;

/// A safeguard to leave out, to show that the checker notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    StampsUnchecked,
    WindowsStayOpen,
    UnknownTakenForQuiet,
    DeposedMasterAnswers,
    ExpulsionsForgotten,
    AppliedTakenForGranted,
    ChangesNotSaved,
    ChangesNotKeptByHolders,
    AbsenceTakenForOverflow,
}

/// A process. One that starts again gets a new number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    Master(usize),
    Holder(usize),
    Client(usize),
}

/// Until when a process is out of action.
#[derive(Clone, Copy, Default)]
pub struct Trouble {
    pub paused: Time,
    pub isolated: Time,
    /// It reaches everybody but the master.
    pub estranged: Time,
}

pub enum Event {
    Tick(Node),
    Deliver(usize, Way),
    Step(Box<Transfer>),
    Think(usize),
    Saved {
        master: usize,
        revision: u64,
        durable: Durable,
    },
    Work(usize),
    StartMaster,
    /// Every caller turns to the master that was left behind.
    SwitchBack(usize),
    ReturnHolder(usize),
    KillMaster(usize),
    StartHolder(usize),
    Fault,
}

/// What a seed is about. Each has only some kinds of fault, so that the mild ones are not hidden by the harsh.
pub struct Plan {
    pub keys: usize,
    /// The keys below this are always under hard pins.
    pub pinned_keys: usize,
    pub is_roomy: bool,
    pub most_replicas: u8,
    pub max_objects: usize,
    pub think: Time,
    /// Small ones make the record of changes overflow, which excuses dropping what is in doubt.
    pub record: Option<RecordLimits>,
    /// Whether masters take turns through etcd, rather than running alone.
    pub is_elected: bool,
    /// A few make the master take its long jobs in many turns.
    pub steps_per_turn: u64,
    pub faults: Vec<Fault>,
}

pub struct World {
    pub random: Rng,
    pub now: Time,
    pub plan: Plan,
    pub sabotage: Option<Sabotage>,
    /// Faults and new calls have ceased.
    pub is_calm: bool,
    pub masters: Vec<Master>,
    /// The last is the leader's.
    pub disks: Vec<Disk>,
    pub holders: Vec<Holder>,
    pub clients: Vec<Client>,
    pub links: Vec<Link>,
    pub checker: Checker,
    pub losses: Losses,
    pub revivals: Revivals,
    pub scheduled: u64,
    events: BTreeMap<(Time, u64), Event>,
    is_traced: bool,
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>, is_traced: bool) -> World {
        let mut random = Rng::with_seed(seed);
        let (keys, is_roomy) = (random.usize(2..=10), random.u8(..3) == 0);
        let plan = Plan {
            keys,
            pinned_keys: [0, 1, keys / 2, keys][random.usize(..4)],
            is_roomy,
            most_replicas: random.u8(1..=3),
            max_objects: if is_roomy || random.u8(..8) > 0 { 1000 } else { 6 },
            think: random.u64(50..300) * MILLISECOND,
            record: (random.u8(..3) == 0).then(|| RecordLimits {
                changes: random.usize(2..30),
                patterns: random.usize(1..5),
                saved: random.usize(..4),
                saved_alone: random.usize(4..8),
                for_strangers: random.usize(1..40),
            }),
            is_elected: random.bool(),
            steps_per_turn: if random.bool() { 1 << 20 } else { random.u64(1000..5000) },
            faults: Fault::ALL.into_iter().filter(|_| random.bool()).collect(),
        };
        World {
            checker: Checker::new(keys, plan.pinned_keys),
            random,
            now: 0,
            plan,
            sabotage,
            is_calm: false,
            masters: Vec::new(),
            disks: vec![Disk::new(1)],
            holders: Vec::new(),
            clients: Vec::new(),
            links: Vec::new(),
            losses: Losses::default(),
            revivals: Revivals::default(),
            scheduled: 0,
            events: BTreeMap::new(),
            is_traced,
        }
    }

    pub fn run(&mut self) {
        self.start_master();
        (0..self.random.usize(1..=4)).for_each(|name| self.start_holder(name));
        (0..self.random.usize(2..=5)).for_each(|_| self.start_client());
        self.after(SECOND / 2, Event::Fault);
        self.run_until(FAULTS_END, |_| false);
        self.is_calm = true;
        self.check_ending();
    }

    /// Returns whether `condition` came true in time. It stops at the first broken promise.
    pub fn run_until(&mut self, limit: Time, mut condition: impl FnMut(&World) -> bool) -> bool {
        while self.now < limit && self.checker.violation.is_none() {
            if condition(self) {
                return true;
            }
            let pause = self.now + TICK;
            while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= pause) {
                let ((time, _), event) = next.remove_entry();
                self.now = time;
                self.handle(event);
                if self.checker.violation.is_some() {
                    return false;
                }
            }
            self.now = pause;
        }
        false
    }

    fn handle(&mut self, event: Event) {
        let possible_at = match &event {
            Event::Tick(node) => self.trouble(*node).paused,
            Event::Think(client) => self.clients[*client].trouble.paused,
            Event::Saved { master, .. } | Event::Work(master) => self.masters[*master].trouble.paused,
            Event::Deliver(link, way) => self.deliverable_at(*link, *way),
            Event::Step(transfer) => self.reachable_at(transfer),
            _ => 0,
        };
        if possible_at > self.now {
            return self.after(possible_at - self.now, event);
        }
        match event {
            Event::Tick(Node::Master(master)) => self.tick_master(master),
            Event::Tick(Node::Holder(holder)) => self.tick_holder(holder),
            Event::Tick(Node::Client(client)) => self.tick_client(client),
            Event::Deliver(link, way) => self.deliver(link, way),
            Event::Step(transfer) => self.step(transfer),
            Event::Think(client) => self.think(client),
            Event::Saved { master, revision, durable } => self.save(master, revision, durable),
            Event::Work(master) => self.work(master),
            Event::StartMaster => self.start_master(),
            Event::SwitchBack(master) => self.switch_back(master),
            Event::ReturnHolder(holder) => self.holders[holder].has_left = false,
            Event::KillMaster(master) => self.kill_master(master),
            Event::StartHolder(name) => self.start_holder(name),
            Event::Fault => self.inject_fault(),
        }
    }

    pub fn after(&mut self, delay: Time, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), event);
    }

    /// Mostly short, and now and then long enough for much to overtake it.
    pub fn latency(&mut self) -> Time {
        let longest = if self.random.u8(..12) == 0 { 60 * MILLISECOND } else { 2 * MILLISECOND };
        self.random.u64(20..longest)
    }

    pub fn trouble(&mut self, node: Node) -> &mut Trouble {
        match node {
            Node::Master(master) => &mut self.masters[master].trouble,
            Node::Holder(holder) => &mut self.holders[holder].trouble,
            Node::Client(client) => &mut self.clients[client].trouble,
        }
    }

    pub fn disk(&self) -> &Disk {
        self.disks.last().expect("there is always a disk")
    }

    pub fn clock(&self) -> Duration {
        Duration::from_micros(self.now)
    }

    pub fn lacks(&self, safeguard: Sabotage) -> bool {
        self.sabotage == Some(safeguard)
    }

    pub fn trace(&self, what: Arguments) {
        if self.is_traced {
            println!("{:>10.3} ms  {what}", self.now as f64 / MILLISECOND as f64);
        }
    }
}
