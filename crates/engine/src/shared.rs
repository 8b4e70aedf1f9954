//! What an engine's handles and threads share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use polyrail_proto::Time;
use polyrail_proto::handshake::Identity;

use crate::copier::Copier;
use crate::fork::Origin;
use crate::inbox::Inbox;
use crate::lane::Guests;
use crate::link::Links;
use crate::memory::{Memory, Table};
use crate::monitor::Meters;
use crate::progress::{Attendant, Crew, Poller, nanos};
use crate::rail::Roster;
use crate::sync::wait_until;
use crate::{Error, Result, Settings};

const TIDY: Duration = Duration::from_secs(1);

pub(crate) struct Shared {
    pub name: String,
    pub incarnation: u64,
    pub settings: Settings,
    pub origin: Origin,
    pub roster: Roster,
    pub poller: Arc<Poller>,
    pub table: Table,
    pub inbox: Inbox,
    pub links: Links,
    pub guests: Guests,
    pub crew: Crew,
    pub attendant: Attendant,
    pub copier: Copier,
    /// `None` unless metrics are served.
    pub meters: Option<Meters>,
    /// How many streams to one peer the threads could keep busy.
    pub streams: usize,
    pub idle_workers: AtomicUsize,
    pub closed: AtomicBool,
    started: Instant,
    /// When lanes are next tidied, in nanoseconds, or `u64::MAX`.
    tidy_at: AtomicU64,
}

impl Shared {
    pub fn new(
        settings: Settings,
        roster: Roster,
        poller: Arc<Poller>,
        threads: usize,
        meters: Option<Meters>,
    ) -> Self {
        let card = roster.card();
        Self {
            name: card.name.clone(),
            incarnation: card.incarnation,
            settings,
            origin: Origin::here(),
            roster,
            poller,
            table: Table::default(),
            inbox: Inbox::default(),
            links: Links::default(),
            guests: Guests::default(),
            crew: Crew::new(threads.min(8) - 1),
            attendant: Attendant::default(),
            copier: Copier::new(threads),
            meters,
            streams: threads,
            idle_workers: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
            started: Instant::now(),
            tidy_at: AtomicU64::new(u64::MAX),
        }
    }

    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    pub fn identity(&self) -> Identity<'_> {
        Identity { name: &self.name, incarnation: self.incarnation, token: self.settings.token.as_deref() }
    }

    pub fn check_open(&self) -> Result<()> {
        self.origin.check()?;
        if self.closed.load(SeqCst) { Err(Error::closed()) } else { Ok(()) }
    }

    /// Ends all access to a region and its aliases, by peers and by our own transfers.
    pub fn revoke(&self, memory: &Memory) {
        memory.revoke();
        for alias in memory.aliases() {
            self.revoke(&alias);
        }
        let copies = self.copier.stop_users_of(self, memory.id);
        wait_until(|| copies.iter().all(|completion| completion.has_ended()));
        let links = self.links.all();
        let users: Vec<_> = links.iter().map(|link| link.cancel_users_of(self, memory.id)).collect();
        for (link, users) in links.iter().zip(users) {
            // Tending it here keeps this safe to call from a waker, on the only worker.
            wait_until(|| {
                let ended = users.iter().all(|completion| completion.has_ended());
                if !ended {
                    link.tend(self);
                }
                ended
            });
        }
        self.roster.forget(memory);
        self.table.remove(memory.id);
        if memory.backing.share.strong_count() > 0 {
            self.tidy_soon();
        }
    }

    pub fn tidy_soon(&self) {
        if self.tidy_at.load(Relaxed) == u64::MAX {
            let now = self.now();
            self.tidy_at.store(nanos(now + TIDY), SeqCst);
            self.poller.wake_by(now, now + TIDY);
        }
    }

    /// Whether tidying is due, which the caller must then do. If it is due later, the timer is set for it.
    pub fn take_tidying(&self, now: Time) -> bool {
        let at = self.tidy_at.load(SeqCst);
        if at > nanos(now) {
            self.poller.wake_by(now, Time::from_nanos(at));
            return false;
        }
        self.tidy_at.compare_exchange(at, u64::MAX, SeqCst, SeqCst).is_ok()
    }
}
