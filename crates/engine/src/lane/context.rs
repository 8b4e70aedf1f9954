//! The parts of an engine that its lanes and links use.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use polyrail_proto::Time;
use polyrail_proto::handshake::Identity;
use polyrail_proto::pairing::LaneCounts;

use super::given_keys::KeyHolders;
use super::inbound_lanes::InboundLanes;
use super::inbox::Inbox;
use crate::base::clock::{Clock, nanos};
use crate::base::error::{Error, Result};
use crate::base::fork::Origin;
use crate::base::keyring::{Keyring, Keys};
use crate::base::poller::Poller;
use crate::base::settings::Settings;
use crate::copy::devices::Devices;
use crate::copy::pool::CopyPool;
use crate::memory::table::Table;
use crate::metrics::meters::Meters;
use crate::rail::set::RailSet;

const TIDY: Duration = Duration::from_secs(1);

pub(crate) struct Context {
    pub name: String,
    pub incarnation: u64,
    pub settings: Settings,
    pub keyring: Keyring,
    pub origin: Origin,
    pub clock: Clock,
    pub rails: RailSet,
    pub poller: Arc<Poller>,
    pub table: Arc<Table>,
    pub inbox: Inbox,
    pub inbound_lanes: InboundLanes,
    pub key_holders: KeyHolders,
    pub devices: Arc<Devices>,
    /// `None` unless metrics are served.
    pub meters: Option<Meters>,
    /// How many lanes to one peer it may keep busy. The most is also its limit on workers.
    pub lane_counts: LaneCounts,
    /// Processor time matters more to it than latency.
    pub bulk_only: bool,
    pub closed: AtomicBool,
    /// When lanes are next tidied, in nanoseconds, or `u64::MAX`.
    tidy_at: AtomicU64,
}

impl Context {
    pub fn new(
        settings: Settings,
        keyring: Keyring,
        rails: RailSet,
        poller: Arc<Poller>,
        pool: &Arc<CopyPool>,
        lane_counts: LaneCounts,
        meters: Option<Meters>,
    ) -> Self {
        let card = rails.card();
        let clock = Clock::start();
        Self {
            name: card.name.clone(),
            incarnation: card.incarnation,
            settings,
            keyring,
            origin: Origin::here(),
            clock,
            rails,
            devices: Devices::new(pool, &poller, clock),
            poller,
            table: Arc::default(),
            inbox: Inbox::default(),
            inbound_lanes: InboundLanes::default(),
            key_holders: KeyHolders::default(),
            meters,
            lane_counts,
            bulk_only: false,
            closed: AtomicBool::new(false),
            tidy_at: AtomicU64::new(u64::MAX),
        }
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub fn identity<'a>(&'a self, keys: &'a Keys) -> Identity<'a> {
        Identity { name: &self.name, incarnation: self.incarnation, tokens: &keys.tokens }
    }

    pub fn check_open(&self) -> Result<()> {
        self.origin.check()?;
        if self.closed.load(SeqCst) { Err(Error::closed()) } else { Ok(()) }
    }

    /// Has the timer tidy the lanes in a second, unless it is about to.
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
