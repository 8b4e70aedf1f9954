//! The master's logic. It does no I/O and reads no clock: messages and the time go in, and actions come out.
//!
//! Each holder gets one ordered stream of commands. The directory changes its own picture at once, and holds back
//! each answer until the holders have applied the commands that it depends on, or have been durably expelled.

mod catalog;
mod commit;
mod copying;
mod eviction;
mod ghosts;
mod inspection;
mod membership;
mod placement;
mod pool;
mod recovery;
mod requests;
mod reuse;
mod sessions;
mod space;
mod table;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::catalog::Catalog;
use self::copying::Copying;
use self::pool::Holder;
use self::requests::Pending;
use self::sessions::Session;
use crate::wire::{FromMaster, ToMaster};
use crate::{Status, Version};

/// The driver's number for a connection. It is never reused.
pub type Conn = u64;

type ObjectId = u32;
type PieceId = u32;
type HolderId = usize;
type MountId = usize;
const NONE: u32 = u32::MAX;

// With a fixed hasher, a simulation repeats exactly.
type Map<K, V> = HashMap<K, V, foldhash::fast::FixedState>;
type Set<K> = HashSet<K, foldhash::fast::FixedState>;

/// The most that one gap between ticks counts for, since a master that was paused has heard nobody.
const LONGEST_STEP: Duration = Duration::from_millis(250);
const HEARTBEAT: Duration = Duration::from_millis(150);
const COMMANDS_PER_MESSAGE: usize = 4096;

/// How a directory behaves.
#[derive(Clone, Debug)]
pub struct Config {
    /// The silence after which a holder is expelled.
    pub holder_timeout: Duration,
    /// The silence after which a writer's reservations are reclaimed.
    pub writer_timeout: Duration,
    /// The disuse after which a soft pin lapses.
    pub soft_pin: Duration,
    /// How many objects the index may have.
    pub max_objects: usize,
    /// How long to wait for the holders of a cluster whose state was lost.
    pub adoption: Duration,
    /// Seeds the hash of keys.
    pub seed: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            holder_timeout: Duration::from_secs(5),
            writer_timeout: Duration::from_secs(5),
            soft_pin: Duration::from_secs(30 * 60),
            max_objects: 100_000_000,
            adoption: Duration::ZERO,
            seed: 0,
        }
    }
}

/// All that must outlive a master.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Durable {
    /// A random number, chosen by the cluster's first master.
    pub cluster: u64,
    /// Higher for each master.
    pub epoch: u64,
    /// The holders whose objects count.
    pub members: Vec<Member>,
}

/// A holder that has been admitted and not expelled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Given at admission, and never again.
    pub id: Version,
    /// Its name.
    pub name: String,
}

/// Something for the driver to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send a message.
    Send(Conn, FromMaster),
    /// Close a connection, after what has been sent.
    Close(Conn),
    /// Save this, and call [`Directory::persisted`] with its revision.
    Persist(u64, Durable),
}

/// One master's term.
pub struct Directory {
    config: Config,
    cluster: u64,
    epoch: u64,
    sequence: u64,
    /// Of the list of members.
    revision: u64,

    catalog: Catalog,
    /// Something has been evicted since space was last freed in another way.
    is_full: bool,
    /// Raised when what a client knows of a mount may be out of date.
    layout: u64,

    clients: Map<Conn, Session>,
    channels: Map<u64, Conn>,
    holder_conns: Map<Conn, HolderId>,
    pending: VecDeque<Pending>,
    /// The hashes of the keys whose commits wait for holders.
    committing: Set<u64>,
    copying: Copying,

    recovering: bool,
    adopt_until: Duration,
    /// Reported objects that are not whole, or not the latest of their key.
    strays: BTreeMap<Version, ObjectId>,

    now: Duration,
    ticked_at: Duration,
    beat_at: Duration,
    heard_at: Option<Duration>,
    counters: Status,
    actions: VecDeque<Action>,
}

impl Directory {
    /// Begins a term. `durable` has been saved with its new epoch.
    pub fn new(config: Config, durable: Durable, now: Duration) -> Self {
        let hasher = foldhash::quality::FixedState::with_seed(config.seed);
        let mut catalog = Catalog { hasher, ..Catalog::default() };
        for Member { id, name } in durable.members {
            catalog.holders.insert(Holder { id, name, awaited: true, ..Holder::default() });
        }
        let mut directory = Self {
            adopt_until: now + config.adoption,
            config,
            cluster: durable.cluster,
            epoch: durable.epoch,
            sequence: 0,
            revision: 0,
            catalog,
            is_full: false,
            layout: 0,
            clients: Map::default(),
            channels: Map::default(),
            holder_conns: Map::default(),
            pending: VecDeque::new(),
            committing: Set::default(),
            copying: Copying::default(),
            recovering: true,
            strays: BTreeMap::new(),
            now,
            ticked_at: now,
            beat_at: now,
            heard_at: None,
            counters: Status::default(),
            actions: VecDeque::new(),
        };
        directory.settle();
        directory
    }

    /// The next thing for the driver to do.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Takes a message. One that is out of place closes its connection.
    pub fn receive(&mut self, now: Duration, conn: Conn, message: ToMaster) {
        self.set_time(now);
        self.heard_at = Some(now);
        let in_place = match (self.holder_conns.get(&conn), message) {
            (Some(&holder), message) => self.hear_holder(holder, message),
            (None, message) if self.clients.contains_key(&conn) => self.hear_client(conn, message),
            (None, ToMaster::Open { channel }) => {
                self.open(conn, channel);
                true
            }
            (None, ToMaster::Join(join)) => self.join(conn, join),
            (None, _) => false,
        };
        if !in_place {
            self.close(conn);
        }
        self.settle();
    }

    /// A connection has ended.
    pub fn closed(&mut self, now: Duration, conn: Conn) {
        self.set_time(now);
        self.forget(conn);
        self.settle();
    }

    /// A revision of the members, and with it every earlier one, is durable.
    pub fn persisted(&mut self, now: Duration, revision: u64) {
        self.set_time(now);
        self.apply_membership(revision);
        self.settle();
    }

    /// Acts on the passing of time. Call it about ten times a second.
    pub fn tick(&mut self, now: Duration) {
        self.set_time(now);
        let step = now.saturating_sub(std::mem::replace(&mut self.ticked_at, now)).min(LONGEST_STEP);
        self.age_holders(step);
        self.age_writers(step);
        self.catalog.policy.lapse_soft_pins(self.config.soft_pin);
        self.copying.renew_allowance();
        if now >= self.beat_at + HEARTBEAT.min(self.config.holder_timeout / 8) {
            self.beat_at = now;
            self.beat();
        }
        self.settle();
    }

    fn set_time(&mut self, now: Duration) {
        (self.now, self.catalog.policy.now) = (now, now);
    }

    fn next_version(&mut self) -> Version {
        self.sequence += 1;
        Version { epoch: self.epoch, sequence: self.sequence }
    }

    fn send(&mut self, conn: Conn, message: FromMaster) {
        self.actions.push_back(Action::Send(conn, message));
    }

    fn close(&mut self, conn: Conn) {
        self.forget(conn);
        self.actions.push_back(Action::Close(conn));
    }

    fn forget(&mut self, conn: Conn) {
        match self.holder_conns.remove(&conn) {
            Some(holder) => self.lose_contact(holder),
            None => self.end_session(conn),
        }
    }

    /// Does whatever the last event has made possible.
    fn settle(&mut self) {
        self.finish_recovery();
        self.advance_requests();
        if !self.recovering {
            self.advance_copying();
        }
        for (_, holder) in &mut self.catalog.holders {
            while let Some(conn) = holder.conn.filter(|_| holder.sent < holder.issued()) {
                let unsent = holder.log.range((holder.sent - holder.applied) as usize..);
                let commands: Vec<_> = unsent.take(COMMANDS_PER_MESSAGE).map(|(command, _)| command.clone()).collect();
                let before = holder.sent;
                holder.sent += commands.len() as u64;
                self.actions.push_back(Action::Send(conn, FromMaster::Commands { before, commands }));
            }
        }
    }

    fn beat(&mut self) {
        for (_, holder) in &self.catalog.holders {
            let beat = match holder.standing {
                pool::Standing::Admitting(_) => FromMaster::Wait,
                _ => FromMaster::Commands { before: holder.sent, commands: Vec::new() },
            };
            self.actions.extend(holder.conn.map(|conn| Action::Send(conn, beat)));
        }
        let waiting = self.pending.iter().filter(|pending| self.clients.contains_key(&pending.conn));
        self.actions.extend(waiting.map(|pending| Action::Send(pending.conn, FromMaster::Wait)));
    }
}
