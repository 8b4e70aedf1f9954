//! Starting an engine, registering memory with it, and meeting peers.

use std::any::Any;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use polyrail_proto::limits::MAX_NAME_BYTES;
use polyrail_proto::pairing::{Failure, FailureKind};

use crate::introduction::fetch_card;
use crate::memory::{Backing, guard, is_writable};
use crate::monitor::{Endpoint, Meters, Publication};
use crate::progress::{Poller, Source, watch_interfaces, work};
use crate::rail::Roster;
use crate::shared::Shared;
use crate::spin::SPIN;
use crate::sync::{lock, sleep_until, spawn};
use crate::{Allocator, Card, Error, ErrorKind, Notification, Peer, RailReport, Region, Result, Rights, Settings};

/// Says how to start an [`Engine`].
#[derive(Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    name: Option<String>,
    address: Option<String>,
    dial_only: bool,
    settings: Option<Settings>,
}

impl EngineBuilder {
    /// The name that peers see. The default is the engine's address.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Where peers find it: `host` or `host:port`. Given a loopback address, the engine uses loopback alone. Given
    /// another, or none, it uses every usable interface. Without a port it takes any. Other machines are
    /// admitted only with a [token](Settings::token).
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Makes it accept no connection. It can still start transfers.
    pub fn dial_only(self) -> Self {
        Self { dial_only: true, ..self }
    }

    /// Uses these settings instead of the environment's.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings: Some(settings), ..self }
    }

    /// Starts the engine and its threads.
    pub fn start(self) -> Result<Engine> {
        let settings = self.settings.map_or_else(Settings::from_env, Ok)?.checked()?;
        Error::check_limit("the engine name's length", self.name.as_ref().map_or(0, String::len), MAX_NAME_BYTES)?;
        guard::install();
        let endpoint = Endpoint::open_or_warn(settings.metrics.as_deref())?;
        let incarnation = getrandom::u64().map_err(|error| Error::new(ErrorKind::System, error.to_string()))?;
        let poller = Poller::new().map(Arc::new).map_err(|error| Error::system("start the engine", error))?;
        // Before the first look at the interfaces, so that no change falls between the two.
        let watching = watch_interfaces(&poller);
        let roster =
            Roster::open(self.name, incarnation, self.address.as_deref(), !self.dial_only, &settings, &poller)?;
        if let Err(error) = watching {
            log::info!("rails that appear later will not be noticed: {error}");
        }
        if !self.dial_only && !roster.loopback_only && settings.no_token {
            let port = roster.address.port();
            log::warn!(
                "with POLYRAIL_NO_TOKEN instead of POLYRAIL_TOKEN, anyone who can reach port {port} can use our regions"
            );
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let rails = roster.reports().iter().filter(|rail| rail.unused.is_none()).count();
        let threads = settings.threads.unwrap_or(cores.min(4 * rails)).max(1);
        let first_card = Card(roster.card());
        let shared = Arc::new(Shared::new(settings, roster, poller, threads, endpoint.is_some().then(Meters::default)));
        let published = Mutex::new(endpoint.map(|endpoint| endpoint.publish(Arc::clone(&shared) as _)));
        let engine = Engine { shared, first_card, published, workers: Mutex::default() };
        for _ in 0..threads {
            let shared = Arc::clone(&engine.shared);
            let worker =
                spawn("polyrail", move || work(&shared)).map_err(|error| Error::system("start a thread", error))?;
            lock(&engine.workers).push(worker);
        }
        Ok(engine)
    }
}

/// One participant: it owns regions, serves peers in the background, and starts transfers. Dropping it closes it.
pub struct Engine {
    pub(crate) shared: Arc<Shared>,
    /// For a forked child, which can take none of the engine's locks.
    first_card: Card,
    pub(crate) published: Mutex<Option<Publication>>,
    workers: Mutex<Vec<JoinHandle<()>>>,
}

impl Engine {
    /// Begins to describe an engine.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// A random number that is new at each start.
    pub fn incarnation(&self) -> u64 {
        self.shared.incarnation
    }

    /// The address that peers can [`connect`](Engine::connect) to.
    pub fn address(&self) -> SocketAddr {
        self.shared.roster.address
    }

    /// The card by which peers can [`meet`](Engine::meet) it.
    pub fn card(&self) -> Card {
        if self.shared.origin.is_here() { Card(self.shared.roster.card()) } else { self.first_card.clone() }
    }

    /// Its rails, with why each unused one is so.
    pub fn rails(&self) -> Vec<RailReport> {
        if self.shared.origin.is_here() { self.shared.roster.reports() } else { Vec::new() }
    }

    /// Allocates and registers zeroed memory, from the allocator that the settings name.
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region> {
        self.allocate_with(self.shared.settings.allocator, len, rights)
    }

    /// Allocates and registers zeroed memory.
    pub fn allocate_with(&self, allocator: Allocator, len: usize, rights: Rights) -> Result<Region> {
        self.shared.check_open()?;
        let failed = |error| Error::system(format!("allocate {len} bytes with {allocator}"), error);
        let (backing, owner) = allocator.allocate(&self.shared.roster, len).map_err(failed)?;
        self.insert(backing, rights, owner)
    }

    /// Registers a vector's bytes. [`Region::into_vec`] gives it back.
    pub fn register(&self, mut memory: Vec<u8>, rights: Rights) -> Result<Region> {
        self.insert(Backing::plain(memory.as_mut_ptr(), memory.len()), rights, memory)
    }

    /// Registers memory that the caller has. `owner` is dropped with the region's handle, after access has ended.
    /// Ranges may overlap. Memory that is not mapped is refused, and so is the right to write to read-only memory.
    /// A pointer to GPU memory is recognised as one.
    ///
    /// # Safety
    /// The memory must stay mapped as it is until a call that revokes the region returns, so for ever if the handle is
    /// forgotten. The one change allowed is to protect its pages or to put inaccessible ones in their place, after which
    /// requests for them fail with [`ErrorKind::Fault`].
    /// Until then no reference may be in use over bytes that a peer or a transfer is changing.
    pub unsafe fn register_raw(
        &self,
        base: *mut u8,
        len: usize,
        rights: Rights,
        owner: impl Send + Sync + 'static,
    ) -> Result<Region> {
        let writable = match is_writable(base.addr(), len) {
            Ok(writable) => writable,
            Err(error) => {
                let gpu = crate::gpu::find(base.addr()).ok_or(error)?;
                // SAFETY: the caller vouches for the same.
                return unsafe { self.register_gpu(gpu, base, len, rights, owner) };
            }
        };
        if rights.allow(Rights::Write) && !writable {
            return Err(Error::new(ErrorKind::Denied, format!("the {len} bytes at {base:p} are read-only memory")));
        }
        self.insert(Backing { writable, ..Backing::plain(base, len) }, rights, owner)
    }

    pub(crate) fn insert(&self, backing: Backing, rights: Rights, owner: impl Any + Send + Sync) -> Result<Region> {
        self.shared.check_open()?;
        let memory = self.shared.table.insert(self.shared.incarnation, backing, rights);
        self.shared.roster.prepare(&memory);
        Ok(Region { memory, shared: Arc::clone(&self.shared), owner: Box::new(owner) })
    }

    /// Meets whichever engine listens at `host:port` now. It waits for one handshake.
    pub fn connect(&self, address: &str) -> Result<Peer> {
        self.connect_within(address, self.shared.settings.timeout)
    }

    /// As [`connect`](Engine::connect), waiting at most `timeout`.
    pub fn connect_within(&self, address: &str, timeout: Duration) -> Result<Peer> {
        self.shared.check_open()?;
        let (card, answered) = fetch_card(&self.shared, address, timeout)?;
        self.peer(&Card(Arc::new(card)), Some(answered))
    }

    /// Meets the engine that a card introduces, which may be this one. It does not wait: lanes open in the background.
    pub fn meet(&self, card: &Card) -> Result<Peer> {
        self.peer(card, None)
    }

    fn peer(&self, card: &Card, dialled: Option<SocketAddr>) -> Result<Peer> {
        self.shared.check_open()?;
        let link = self.shared.links.meet(&self.shared, &card.0, dialled);
        Ok(Peer { shared: Arc::clone(&self.shared), link, timeout: self.shared.settings.timeout })
    }

    /// Takes the oldest notification, if there is one.
    pub fn try_notification(&self) -> Result<Option<Notification>> {
        self.shared.origin.check()?;
        self.shared.inbox.take(None)
    }

    /// Takes the oldest notification, waiting at most `timeout` for one.
    pub fn wait_notification(&self, timeout: Duration) -> Result<Option<Notification>> {
        let started = Instant::now();
        loop {
            match self.try_notification()? {
                None if started.elapsed() >= timeout => return Ok(None),
                None if started.elapsed() >= SPIN => break,
                None => std::thread::yield_now(),
                taken => return Ok(taken),
            }
        }
        sleep_until(started.checked_add(timeout), |waker| self.shared.inbox.take(Some(waker)).transpose()).transpose()
    }

    /// Takes the oldest notification, once there is one. Dropping the future loses none.
    pub fn notification(&self) -> impl Future<Output = Result<Notification>> + Send + use<> {
        let shared = Arc::clone(&self.shared);
        std::future::poll_fn(move |context| {
            shared.origin.check()?;
            shared.inbox.take(Some(context.waker())).transpose().map_or(Poll::Pending, Poll::Ready)
        })
    }

    /// Ends every transfer, closes every lane and stops the threads. No peer can touch a region afterwards, though
    /// its handle still reaches the bytes. Later calls fail with [`ErrorKind::Closed`].
    pub fn close(&self) {
        let shared = &*self.shared;
        if !shared.origin.is_here() {
            return;
        }
        // Held throughout, so that a second caller also returns only when all is closed.
        let mut workers = lock(&self.workers);
        if shared.closed.swap(true, SeqCst) {
            return;
        }
        let published = lock(&self.published).take();
        drop(published);
        shared.poller.stop();
        for worker in workers.drain(..).filter(|worker| worker.thread().id() != std::thread::current().id()) {
            _ = worker.join();
        }
        shared.roster.close(&shared.poller);
        shared.links.close(shared);
        for (key, source) in shared.poller.sources() {
            match source {
                Source::Lane(lane) => lane.close(shared, Failure::new(FailureKind::Retired, "the engine closed")),
                Source::Interfaces(socket) => shared.poller.remove(key, &socket),
                _ => {}
            }
        }
        shared.crew.stop();
        shared.copier.close(shared);
        shared.inbox.close();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
        // Any that are left are a parent's threads, which do not exist in this process.
        std::mem::forget(self.workers.get_mut().map(std::mem::take));
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("name", &self.name()).field("address", &self.address()).finish()
    }
}
