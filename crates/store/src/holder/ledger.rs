//! The holder's logic: its records, and its side of the talk with the master. It does no I/O and reads no clock.

use std::collections::{BTreeMap, VecDeque};

use super::missed::{Missed, take_page};
use crate::base::limits::MAX_PIECES_PER_HOLDER;
use crate::wire::{Change, Command, DrainRequest, Fetch, FromMaster, Join, Membership, MountState, Record, ToMaster};
use crate::{Unmounted, Version};

const RECORDS_PER_PAGE: usize = 2048;

/// What a ledger does to the memory that it accounts for.
pub trait Memory {
    /// Sets a word of the table that readers check.
    fn stamp(&mut self, slot: u32, value: u32);
    /// Revokes a mount's write region, so that nothing more lands through it, and returns the descriptor of a new one.
    fn fence(&mut self, mount: u64) -> Vec<u8>;
    /// Starts a fetch through the mount's present write region. Its end is reported to [`Ledger::fetched`].
    fn fetch(&mut self, fetch: Fetch);
}

/// Something that the holder's owner may be waiting for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The master has taken this mount into the pool. Each new master says so again.
    Accepted(u64),
    /// All that can leave this mount has left.
    Drained(u64, Unmounted),
    /// A live holder has our name.
    NameTaken,
    /// The master will not have us for now, for this reason. The objects stay.
    Refused(String),
}

/// How a holder introduces itself.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// Its name in the pool.
    pub name: String,
    /// Its engine's IP address.
    pub host: String,
    /// Equal for holders that fail together.
    pub machine: String,
    /// The card of its engine.
    pub card: Vec<u8>,
    /// The descriptor of its table of stamps.
    pub stamps: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Apart,
    /// Connected, and yet to ask to join.
    Arrived,
    Asked,
    /// The report goes on from this slot.
    Reporting(usize),
    Following,
    Leaving,
}

/// What one holder holds.
pub struct Ledger {
    identity: Identity,
    membership: Option<Membership>,
    /// The highest version that it has seen.
    latest: Version,
    missed: Missed,
    mounts: BTreeMap<u64, MountState>,
    /// By slot.
    records: Vec<Option<Record>>,
    /// The bytes of the pieces on each mount.
    held: BTreeMap<u64, u64>,
    last_stamp: u32,
    /// How many commands of the present session have been carried out.
    applied: u64,

    phase: Phase,
    /// What the report has yet to bring of `missed`.
    unreported: Vec<Change>,
    owes_card: bool,
    owes_mounts: bool,
    owes_count: bool,
    /// The master's task for each of ours. They have numbers of their own, since each master counts from one.
    fetching: BTreeMap<u64, u64>,
    last_fetch: u64,
    fetched: VecDeque<ToMaster>,
    events: VecDeque<Event>,
}

impl Ledger {
    /// A holder with no mounts, which belongs to no cluster.
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            membership: None,
            latest: Version::default(),
            missed: Missed::default(),
            mounts: BTreeMap::new(),
            records: Vec::new(),
            held: BTreeMap::new(),
            last_stamp: 0,
            applied: 0,
            phase: Phase::Apart,
            unreported: Vec::new(),
            owes_card: false,
            owes_mounts: false,
            owes_count: false,
            fetching: BTreeMap::new(),
            last_fetch: 0,
            fetched: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// A new connection to a master has opened.
    pub fn connected(&mut self) {
        self.disconnected();
        self.phase = Phase::Arrived;
    }

    /// The connection has ended. The objects stay.
    pub fn disconnected(&mut self) {
        self.phase = Phase::Apart;
        self.fetching.clear();
        self.fetched.clear();
    }

    /// Whether a master has any use for this holder, or waits for it.
    pub fn is_needed(&self) -> bool {
        !self.mounts.is_empty() || self.membership.is_some()
    }

    /// Says where the holder can be reached now.
    pub fn set_card(&mut self, host: String, card: Vec<u8>) {
        self.owes_card |= host != self.identity.host || card != self.identity.card;
        self.identity.host = host;
        self.identity.card = card;
    }

    /// Takes a message. After `false`, hang up and connect again.
    pub fn receive(&mut self, message: FromMaster, memory: &mut impl Memory) -> bool {
        match (self.phase, message) {
            (Phase::Leaving, _) | (_, FromMaster::Wait | FromMaster::Receiving) => true,
            (Phase::Asked, FromMaster::Welcome { membership, report }) => self.follow(membership, report, memory),
            (Phase::Asked, FromMaster::Refused(why)) => {
                self.events.push_back(Event::Refused(why));
                false
            }
            (Phase::Asked, FromMaster::NameTaken) => {
                self.events.push_back(Event::NameTaken);
                false
            }
            (Phase::Reporting(_) | Phase::Following, FromMaster::Commands { before, commands }) => {
                let Some(repeated) = self.applied.checked_sub(before) else { return false };
                for command in commands.into_iter().skip(repeated as usize) {
                    self.apply(command, memory);
                    self.applied += 1;
                }
                self.owes_count = true;
                true
            }
            _ => false,
        }
    }

    fn follow(&mut self, offered: Membership, report: bool, memory: &mut impl Memory) -> bool {
        let known = self.membership;
        // A master whose versions are not above all that we have seen is deposed.
        let is_in_order = if report { offered.session > self.latest } else { known == Some(offered) };
        if !is_in_order {
            return false;
        }
        if report {
            // Whoever writes now got the space from an earlier master, and the new one will take it for free.
            self.mounts.values_mut().for_each(|mount| mount.write_region = memory.fence(mount.id));
            if known.is_none_or(|known| known.member != offered.member) {
                self.missed = Missed::default();
            }
            self.membership = Some(offered);
            self.latest = offered.session;
            self.applied = 0;
            self.unreported = self.missed.changes();
        }
        self.phase = if report { Phase::Reporting(0) } else { Phase::Following };
        self.owes_mounts = true;
        self.owes_count = true;
        true
    }

    fn apply(&mut self, command: Command, memory: &mut impl Memory) {
        match command {
            Command::Record(record) => {
                let slot = record.slot as usize;
                self.last_stamp = record.stamp;
                self.latest = self.latest.max(record.version);
                if self.mounts.contains_key(&record.mount) && slot < MAX_PIECES_PER_HOLDER {
                    memory.stamp(record.slot, record.stamp);
                    self.records.resize_with(self.records.len().max(slot + 1), || None);
                    *self.held.entry(record.mount).or_default() += record.len;
                    self.records[slot].replace(record).inspect(|old| uncount(&mut self.held, old));
                }
            }
            Command::Drop { slot } => {
                if let Some(record) = self.records.get_mut(slot as usize).and_then(Option::take) {
                    memory.stamp(slot, 0);
                    uncount(&mut self.held, &record);
                }
            }
            Command::Fence { mount } => {
                if let Some(state) = self.mounts.get_mut(&mount) {
                    state.write_region = memory.fence(mount);
                    self.owes_mounts = true;
                }
            }
            Command::Fetch(fetch) if self.mounts.contains_key(&fetch.mount) => {
                self.last_fetch += 1;
                self.fetching.insert(self.last_fetch, fetch.task);
                memory.fetch(Fetch { task: self.last_fetch, ..*fetch });
            }
            Command::Fetch(fetch) => self.fetched.push_back(ToMaster::Fetched { task: fetch.task, whole: false }),
            Command::Accepted { mount } => self.events.push_back(Event::Accepted(mount)),
            Command::Drained { mount, number, outcome } => {
                if self.mounts.get(&mount).and_then(|it| it.drain).is_some_and(|request| request.number == number) {
                    self.events.push_back(Event::Drained(mount, outcome));
                }
            }
            Command::Drain => {
                let mounts = self.mounts.values().filter(|mount| mount.drain.is_none_or(|it| !it.is_cut_short));
                self.drain(&mounts.map(|mount| mount.id).collect::<Vec<_>>());
            }
            Command::Keep { members, changes, .. } => {
                let versions = changes.iter().map(|change| change.at).chain(members.as_ref().map(|list| list.as_of));
                self.latest = versions.fold(self.latest, Version::max);
                self.missed.keep(members.map(|list| *list), changes);
            }
        }
    }

    /// Lends more memory.
    pub fn mount(&mut self, mount: MountState) {
        self.mounts.insert(mount.id, mount);
        self.owes_mounts = true;
    }

    /// Asks for the objects to be moved off these mounts.
    pub fn drain(&mut self, mounts: &[u64]) {
        for mount in self.mounts.values_mut().filter(|mount| mounts.contains(&mount.id)) {
            let number = mount.drain.map_or(0, |request| request.number + 1);
            mount.drain = Some(DrainRequest { number, is_cut_short: false });
        }
        self.owes_mounts = true;
    }

    /// Asks for the drains of these mounts to end now, with what is left.
    pub fn cut_short(&mut self, mounts: &[u64]) {
        let chosen = self.mounts.values_mut().filter(|mount| mounts.contains(&mount.id));
        chosen.flat_map(|mount| &mut mount.drain).for_each(|request| request.is_cut_short = true);
        self.owes_mounts = true;
    }

    /// What would be lost with these mounts, as far as that can be told without a master.
    pub fn losses(&self, mounts: &[u64]) -> Unmounted {
        let has_others = self.has_other_members();
        let sole = self.records().filter(|it| mounts.contains(&it.mount) && (it.replicas == 1 || !has_others));
        let mut sole: Vec<_> = sole.collect();
        sole.sort_by_key(|record| (std::cmp::Reverse(record.pin as u8), record.version));
        sole.dedup_by_key(|record| record.version);
        let mut outcome = Unmounted::default();
        sole.into_iter().for_each(|record| outcome.lose(&record.key, record.pin, has_others));
        outcome
    }

    /// Whether the pool had another holder when a master last said.
    pub fn has_other_members(&self) -> bool {
        let mut others =
            self.missed.members.members.iter().filter(|it| self.membership.is_none_or(|own| own.member != it.id));
        others.any(|member| member.absence.is_none() || member.is_returning)
    }

    /// Drops a mount with whatever is on it.
    pub fn unmount(&mut self, mount: u64, memory: &mut impl Memory) {
        self.mounts.remove(&mount);
        self.wipe(|record| record.mount == mount, memory);
        self.owes_mounts = true;
    }

    /// Drops everything, and tells the master if there is one.
    pub fn leave(&mut self, memory: &mut impl Memory) {
        self.mounts.clear();
        self.wipe(|_| true, memory);
        self.membership = None;
        self.leave_with_objects();
    }

    /// Tells the master, if there is one, that the holder goes and keeps its objects. They return if it connects again.
    pub fn leave_with_objects(&mut self) {
        self.phase = if matches!(self.phase, Phase::Apart | Phase::Arrived) { Phase::Apart } else { Phase::Leaving };
        self.owes_count = true;
    }

    fn wipe(&mut self, chosen: impl Fn(&Record) -> bool, memory: &mut impl Memory) {
        let dropped = self.records.iter_mut().filter_map(|record| record.take_if(|record| chosen(record)));
        for record in dropped {
            memory.stamp(record.slot, 0);
            uncount(&mut self.held, &record);
        }
        self.held.retain(|mount, _| self.mounts.contains_key(mount));
    }

    /// A fetch has ended, and its destination is quiet.
    pub fn fetched(&mut self, task: u64, whole: bool) {
        self.fetched.extend(self.fetching.remove(&task).map(|task| ToMaster::Fetched { task, whole }));
    }

    /// The next message for the master.
    pub fn poll(&mut self) -> Option<ToMaster> {
        match self.phase {
            Phase::Apart | Phase::Asked => None,
            Phase::Arrived => {
                self.phase = Phase::Asked;
                self.owes_card = false;
                Some(ToMaster::Join(Box::new(self.join())))
            }
            Phase::Leaving => {
                let keeps_objects = self.membership.is_some();
                std::mem::take(&mut self.owes_count).then_some(ToMaster::Leave { keeps_objects })
            }
            _ if std::mem::take(&mut self.owes_card) => {
                Some(ToMaster::Card { host: self.identity.host.clone(), card: self.identity.card.clone() })
            }
            _ if std::mem::take(&mut self.owes_mounts) => {
                Some(ToMaster::Mounts(self.mounts.values().cloned().collect()))
            }
            Phase::Reporting(_) if !self.unreported.is_empty() => {
                Some(ToMaster::Changes(take_page(&mut self.unreported)))
            }
            Phase::Reporting(from) => {
                let page: Vec<_> = self.records.iter().skip(from).flatten().take(RECORDS_PER_PAGE).cloned().collect();
                self.phase = page.last().map_or(Phase::Following, |last| Phase::Reporting(last.slot as usize + 1));
                let last_stamp = self.last_stamp;
                Some(if page.is_empty() { ToMaster::Reported { last_stamp } } else { ToMaster::Records(page) })
            }
            Phase::Following if std::mem::take(&mut self.owes_count) => Some(ToMaster::Applied(self.applied)),
            Phase::Following => self.fetched.pop_front(),
        }
    }

    fn join(&self) -> Join {
        let Identity { name, host, machine, card, stamps } = self.identity.clone();
        Join {
            name,
            host,
            machine,
            card,
            stamps,
            membership: self.membership,
            members: self.missed.members.clone(),
            latest: self.latest,
            has_pieces: self.records().next().is_some(),
            has_changes: self.missed.has_changes(),
        }
    }

    /// The next thing that has happened.
    pub fn event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Whether it has reported to the master that it is connected to.
    pub fn is_following(&self) -> bool {
        self.phase == Phase::Following
    }

    /// Each mount, and the bytes of the pieces on it.
    pub fn fill(&self) -> impl Iterator<Item = (&MountState, u64)> {
        self.mounts.values().map(|mount| (mount, self.held.get(&mount.id).copied().unwrap_or(0)))
    }

    /// What it holds.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().flatten()
    }
}

fn uncount(held: &mut BTreeMap<u64, u64>, record: &Record) {
    held.entry(record.mount).and_modify(|bytes| *bytes -= record.len);
}
