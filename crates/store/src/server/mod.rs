//! The master as a server: one thread that sleeps in its poller, and one that keeps its state.

mod connection;
mod election;
mod event_loop;
mod gate;
mod keeper;
mod metrics;
mod state_file;

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, io};

use polyrail::internal::{Endpoint, Publication, clean_token};
use socket2::{Domain, Socket, Type};

use self::election::Candidate;
use self::event_loop::{EventLoop, WAKER};
use self::gate::Gate;
use self::keeper::Keeper;
use self::state_file::StateFile;
use crate::directory::Config;
use crate::sync::{lock, spawn};
use crate::{Error, ErrorKind, Result, Status};

/// Where a master keeps its epoch, its members, and what the absent ones have missed. It keeps no index.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// In `$XDG_STATE_HOME/polyrail/`, in a file named after its address.
    DefaultFile,
    /// In this file.
    File(PathBuf),
    /// Nowhere: the pool ends with this master.
    Memory,
    /// In etcd, through which several masters elect a leader.
    Etcd {
        /// Each is `host:port` or `http://host:port`.
        endpoints: Vec<String>,
        /// Tells apart the pools that share an etcd. Clients assume `default`.
        cluster: String,
    },
}

/// How to run a master.
#[derive(Clone)]
#[non_exhaustive]
pub struct MasterOptions {
    /// `host` or `host:port`. Port 0 means any.
    pub listen: String,
    /// The address that standbys and etcd give to clients. Default: where it listens.
    pub advertise: Option<String>,
    /// Where it keeps its state.
    pub state: State,
    /// The cluster's shared secret. Without one, only this machine is admitted.
    pub token: Option<String>,
    /// Admits any machine without a token.
    pub no_token: bool,
    /// The silence after which a holder is expelled. Its objects return with it.
    pub holder_timeout: Duration,
    /// The silence after which the space that a writer has reserved is reclaimed.
    pub writer_timeout: Duration,
    /// The disuse after which a soft pin lapses.
    pub soft_pin: Duration,
    /// How long an object that `exists` has reported is evicted only when no other unpinned one can be.
    pub lease: Duration,
    /// The number of objects beyond which puts evict. It bounds the master's memory.
    pub max_objects: usize,
    /// Where to serve `/metrics` and `/health`, as in [`polyrail::Settings::metrics`].
    pub metrics: Option<String>,
}

impl MasterOptions {
    /// The defaults: the default state file, and what `POLYRAIL_TOKEN`, `POLYRAIL_NO_TOKEN` and `POLYRAIL_METRICS` say.
    pub fn new(listen: impl Into<String>) -> Result<Self> {
        let Config { holder_timeout, writer_timeout, soft_pin, lease, max_objects, .. } = Config::default();
        let polyrail::Settings { token, no_token, metrics, .. } = polyrail::Settings::from_env()?;
        let (listen, state) = (listen.into(), State::DefaultFile);
        Ok(Self {
            listen,
            advertise: None,
            state,
            token,
            no_token,
            holder_timeout,
            writer_timeout,
            soft_pin,
            lease,
            max_objects,
            metrics,
        })
    }

    fn config(&self) -> Result<Config> {
        const SHORTEST: Duration = Duration::from_millis(300);
        const MOST_OBJECTS: usize = 1 << 31;
        let Self { holder_timeout, writer_timeout, soft_pin, lease, max_objects, .. } = *self;
        if holder_timeout.min(writer_timeout) < SHORTEST {
            return Err(Error::invalid(format!("the timeouts of holders and writers must be at least {SHORTEST:?}")));
        } else if !(1..=MOST_OBJECTS).contains(&max_objects) {
            return Err(Error::invalid(format!("the limit on objects must be from 1 to {MOST_OBJECTS}")));
        } else if self.token.is_some() && self.no_token {
            return Err(Error::invalid("a token (POLYRAIL_TOKEN) contradicts no_token (POLYRAIL_NO_TOKEN); drop one"));
        }
        let is_elected = matches!(self.state, State::Etcd { .. });
        Ok(Config { holder_timeout, writer_timeout, soft_pin, lease, max_objects, is_elected, ..Config::default() })
    }
}

impl fmt::Debug for MasterOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MasterOptions")
            .field("listen", &self.listen)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}

/// What a master's threads and its handle share.
struct Shared {
    waker: mio::Waker,
    stopping: AtomicBool,
    leads: AtomicBool,
    failure: OnceLock<Error>,
    /// Where a scrape waits for the status, which a standby does not have.
    scrape: Mutex<Option<mpsc::Sender<Option<Status>>>>,
}

impl Shared {
    fn stop(&self) {
        self.stopping.store(true, SeqCst);
        _ = self.waker.wake();
    }

    /// Starts a thread whose failure stops the master.
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        run: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let shared = Arc::clone(self);
        spawn(name, move || {
            let panicked = |_| Err(Error::new(ErrorKind::System, "the master has panicked"));
            if let Err(error) = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked) {
                log::error!("the master stops: {error}");
                _ = shared.failure.set(error);
                shared.leads.store(false, SeqCst);
                shared.stop();
            }
        })
    }
}

/// The store's directory, served by threads of this process. Dropping it stops it.
pub struct Master {
    address: SocketAddr,
    shared: Arc<Shared>,
    published: Mutex<Option<Publication>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    process: u32,
}

impl Master {
    /// Reads the saved state and starts to listen.
    pub fn start(options: MasterOptions) -> Result<Self> {
        let config = options.config()?;
        let gate =
            Gate { token: options.token.as_deref().map(clean_token).transpose()?, admits_anyone: options.no_token };
        let endpoint = Endpoint::open_or_warn(options.metrics.as_deref())?;
        let cannot_listen = |error| Error::system(format!("listen on {:?}", options.listen), error);
        let listener = listen(&crate::net::resolve(&options.listen)?).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        if options.no_token && !address.ip().is_loopback() {
            log::warn!("without POLYRAIL_TOKEN, anyone who can reach port {} can use this store", address.port());
        }
        let poll = mio::Poll::new().map_err(cannot_listen)?;
        let waker = mio::Waker::new(poll.registry(), WAKER).map_err(cannot_listen)?;
        let shared = Arc::new(Shared {
            waker,
            stopping: false.into(),
            leads: false.into(),
            failure: OnceLock::new(),
            scrape: Mutex::default(),
        });
        let ((news, news_rx), (orders_tx, orders)) = (mpsc::channel(), mpsc::channel());
        let keeper = Keeper { shared: Arc::clone(&shared), news, orders };
        let keeping = match options.state {
            State::Memory => keeper.keep_in(None),
            State::File(path) => keeper.keep_in(Some(StateFile::open(path)?)),
            State::DefaultFile => keeper.keep_in(Some(StateFile::open(StateFile::default_path(address)?)?)),
            State::Etcd { endpoints, cluster } => {
                let candidate = Candidate::new(keeper, &endpoints, &cluster, address, options.advertise)?;
                shared.spawn("polyrail-keeper", move || candidate.run())
            }
        }?;
        let server = EventLoop::new(Arc::clone(&shared), poll, listener, config, gate, news_rx, orders_tx);
        let serving = shared.spawn("polyrail-master", move || server.run())?;
        let published = Mutex::new(endpoint.map(|endpoint| endpoint.publish(Arc::clone(&shared) as _)));
        Ok(Self {
            address,
            shared,
            published,
            threads: Mutex::new(vec![serving, keeping]),
            process: std::process::id(),
        })
    }

    /// Starts a master for a first try: on any port of loopback, with no saved state.
    pub fn embedded() -> Result<Self> {
        Self::start(MasterOptions { state: State::Memory, ..MasterOptions::new("127.0.0.1:0")? })
    }

    /// Where it listens, with the real port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether it serves, rather than standing by.
    pub fn is_leader(&self) -> bool {
        self.shared.leads.load(SeqCst)
    }

    /// Why it has stopped by itself, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.shared.failure.get().cloned()
    }

    /// Closes its connections, gives up its lead, and waits for its threads. The holders keep their objects.
    pub fn stop(&self) {
        if self.process == std::process::id() {
            lock(&self.published).take();
            self.shared.stop();
            lock(&self.threads).drain(..).for_each(|thread| _ = thread.join());
            self.shared.leads.store(false, SeqCst);
        }
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.stop();
        // Any that are left are a parent's threads, which do not exist in this process.
        std::mem::forget(self.threads.get_mut().map(std::mem::take));
    }
}

impl fmt::Debug for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Master").field("address", &self.address).field("leads", &self.is_leader()).finish()
    }
}

fn listen(addresses: &[SocketAddr]) -> io::Result<mio::net::TcpListener> {
    let listen_on = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        Ok(mio::net::TcpListener::from_std(socket.into()))
    };
    let none = Err(io::ErrorKind::AddrNotAvailable.into());
    addresses.iter().fold(none, |listener, address| listener.or_else(|_| listen_on(*address)))
}
