//! The master's logic. It does no I/O and reads no clock: messages and the time go in, and actions come out.
//!
//! Each holder gets one ordered stream of commands. The directory changes its own picture at once, and holds back
//! each answer until the holders have applied the commands that it depends on. A holder that falls silent is expelled
//! instead, and the changes that it misses are recorded, so that it can return with the rest of its objects.

mod absentees;
mod catalog;
mod changes;
mod commit;
mod copying;
mod draining;
mod durable;
mod eviction;
mod expulsion;
mod ghosts;
mod holders;
mod inspection;
mod joining;
mod pattern;
mod placement;
mod pool;
mod reconciling;
mod recording;
mod reports;
mod requests;
mod reuse;
mod scanning;
mod sessions;
mod space;
mod table;

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use self::absentees::Absentees;
use self::catalog::Catalog;
#[cfg(test)]
pub(crate) use self::catalog::hash;
use self::copying::Copying;
pub use self::durable::{Durable, SavedChanges};
use self::pool::{Holder, Return};
pub use self::recording::RecordLimits;
use self::recording::Recording;
use self::requests::Pending;
use self::sessions::Session;
use crate::wire::{FromMaster, Member, ToMaster};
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
/// What it costs to look at one object, against [`Config::steps_per_turn`].
const STEPS_PER_OBJECT: u64 = 512;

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
    /// How long an object that `exists` has reported is evicted only after the other unpinned ones.
    pub lease: Duration,
    /// How long to wait for holders that no list of members names, once the saved state has proved to be missing.
    pub adoption: Duration,
    /// Whether the masters of the cluster take turns, so that a later epoch means that this one is deposed.
    pub is_elected: bool,
    /// Bounds the record of the changes that absent members miss.
    pub record: RecordLimits,
    /// How much work a long job does before other events get a turn, in steps of a few nanoseconds.
    pub steps_per_turn: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            holder_timeout: Duration::from_secs(5),
            writer_timeout: Duration::from_secs(5),
            soft_pin: Duration::from_secs(30 * 60),
            max_objects: 100_000_000,
            lease: Duration::from_secs(10),
            adoption: Duration::from_secs(1),
            is_elected: false,
            record: RecordLimits::default(),
            steps_per_turn: 4096 * STEPS_PER_OBJECT,
        }
    }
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
    /// The epoch in which the term began, and when that was.
    term: u64,
    began_at: Duration,
    /// Of the versions that it gives out. It rises above those of any other master whose holders come here.
    epoch: u64,
    sequence: u64,
    /// The revisions of the state that were last sent to be saved, and last saved.
    revision: u64,
    saved: u64,
    must_save: bool,
    /// Why the last save failed, if it did.
    save_failure: Option<String>,

    catalog: Catalog,
    /// Something has been evicted since space was last freed in another way.
    is_full: bool,
    /// Raised when what a client knows of a mount may be out of date.
    layout: u64,
    /// Changes when objects return, which a scan under way may have passed the places of.
    generation: Version,

    clients: Map<Conn, Session>,
    channels: Map<u64, Conn>,
    holder_conns: Map<Conn, HolderId>,
    pending: VecDeque<Pending>,
    /// Each reservation whose commit waits for holders, by its key's hash.
    committing: Map<u64, ObjectId>,
    /// A commit with a lower version starts again, since a remove by pattern has overtaken it.
    oldest_to_install: Version,
    copying: Copying,

    absentees: Absentees,
    record: Recording,
    /// Requests wait, since holders have yet to report or their objects to be checked.
    recovering: bool,
    /// No other master has had these holders, so hits can be served during a recovery.
    trusts_index: bool,
    adopt_until: Duration,
    /// Objects dropped in doubt that have yet to be logged.
    unlogged_doubts: u64,

    now: Duration,
    ticked_at: Duration,
    beat_at: Duration,
    heard_holder_at: Option<Duration>,
    heard_client_at: Option<Duration>,
    counters: Status,
    actions: VecDeque<Action>,
}

impl Directory {
    /// Begins a term. `durable` has been saved with its new epoch, and `is_blank` says that there was none before.
    pub fn new(config: Config, durable: Durable, is_blank: bool, now: Duration) -> Self {
        let start = Version { epoch: durable.epoch, sequence: 0 };
        let mut catalog = Catalog::default();
        let mut absentees = Absentees::new(durable.forgotten);
        for Member { id, name, absence, is_returning } in durable.members {
            if let Some(absence) = absence {
                absentees.insert(id, name.clone(), absence);
            }
            if absence.is_none() || is_returning {
                let returning = is_returning.then_some(Return::Checking);
                catalog.holders.insert(Holder { id, name, awaited: true, returning, ..Holder::default() });
            }
        }
        let record = Recording::load(durable.changes, durable.last_changed, start, &mut absentees);
        let mut directory = Self {
            adopt_until: if is_blank { now + config.adoption } else { now },
            config,
            cluster: durable.cluster,
            term: durable.epoch,
            began_at: now,
            epoch: durable.epoch,
            sequence: 0,
            revision: 0,
            saved: 0,
            must_save: false,
            save_failure: None,
            catalog,
            is_full: false,
            layout: 0,
            generation: start,
            clients: Map::default(),
            channels: Map::default(),
            holder_conns: Map::default(),
            pending: VecDeque::new(),
            committing: Map::default(),
            oldest_to_install: start,
            copying: Copying::default(),
            absentees,
            record,
            recovering: true,
            trusts_index: true,
            unlogged_doubts: 0,
            now,
            ticked_at: now,
            beat_at: now,
            heard_holder_at: None,
            heard_client_at: None,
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
        let in_place = match (self.holder_conns.get(&conn), message) {
            (Some(&holder), message) => self.hear_holder(holder, message),
            (None, message) if self.clients.contains_key(&conn) => self.hear_client(conn, message),
            (None, ToMaster::Open { channel, knows_others }) => {
                self.open(conn, channel, knows_others);
                true
            }
            (None, ToMaster::Join(join)) => self.join(conn, *join),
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

    /// A revision of the state, and with it every earlier one, is durable.
    pub fn persisted(&mut self, now: Duration, revision: u64) {
        self.set_time(now);
        self.saved = self.saved.max(revision);
        self.save_failure = None;
        self.record.note_saved(self.saved);
        self.welcome_admitted();
        self.settle();
    }

    /// The state cannot be saved for now. What needs it is refused, and everything else goes on.
    pub fn not_persisted(&mut self, now: Duration, why: String) {
        self.set_time(now);
        self.refuse_admissions(&why);
        self.save_failure = Some(why);
        self.settle();
    }

    /// Whether a long job is under way, so that [`Directory::work`] should be called without waiting.
    pub fn has_work(&self) -> bool {
        self.has_pieces_to_forget() || self.has_objects_to_check()
    }

    /// Takes the long jobs one turn further.
    pub fn work(&mut self, now: Duration) {
        self.set_time(now);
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

    /// Puts later versions above `other`, and above those of any master that has begun by now.
    fn raise_epoch(&mut self, other: u64) {
        let clock = self.term + self.now.saturating_sub(self.began_at).as_millis() as u64;
        self.epoch = self.epoch.max(clock).max(other.saturating_add(1));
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
        self.advance_departures();
        self.advance_returns();
        // Before any request goes on, so that a holder has the members before it has a piece.
        self.share_record();
        self.advance_requests();
        if !self.recovering {
            self.advance_copying();
        }
        self.share_record();
        self.save_if_needed();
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
