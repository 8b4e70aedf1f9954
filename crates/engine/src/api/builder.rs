//! Starting an engine.

use std::sync::{Arc, Mutex};

use polyrail_proto::limits::MAX_NAME_BYTES;
use polyrail_proto::pairing::LaneCounts;

use super::card::Card;
use super::engine::Engine;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::keyring::Keyring;
use crate::base::poller::Poller;
use crate::base::settings::Settings;
use crate::copy::pool::CopyPool;
use crate::lane::context::Context;
use crate::memory::guard;
use crate::metrics::endpoint::Endpoint;
use crate::metrics::meters::Meters;
use crate::rail::set::RailSet;
use crate::runtime::housekeeping::watch_interfaces;
use crate::runtime::shared::Shared;
use crate::runtime::worker::add_worker;

/// More are opened while they raise the rate.
const FIRST_LANES_PER_RAIL: usize = 4;

/// Says how to start an [`Engine`].
#[derive(Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    name: Option<String>,
    address: Option<String>,
    dial_only: bool,
    bulk_only: bool,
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

    /// For Polyrail's own crates, where no transfer is urgent. It gives up latency to save processor time: idle workers
    /// sleep at once, and lanes have longer queues, and so fewer and larger slices.
    #[doc(hidden)]
    pub fn bulk_only(self) -> Self {
        Self { bulk_only: true, ..self }
    }

    /// Uses these settings instead of the environment's.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings: Some(settings), ..self }
    }

    /// Starts the engine and its threads.
    pub fn start(self) -> Result<Engine> {
        let settings = self.settings.map_or_else(Settings::from_env, Ok)?.checked()?;
        Error::check_limit("the engine name's length", self.name.as_ref().map_or(0, String::len), MAX_NAME_BYTES)?;
        let keyring = Keyring::open(&settings)?;
        guard::install();
        let endpoint = Endpoint::open_or_warn(settings.metrics.as_deref())?;
        let incarnation = getrandom::u64().map_err(|error| Error::new(ErrorKind::System, error.to_string()))?;
        let poller = Poller::new().map(Arc::new).map_err(|error| Error::system("start the engine", error))?;
        // Before the first look at the interfaces, so that no change falls between the two.
        let watching = watch_interfaces(&poller);
        let pool = CopyPool::new();
        let rails =
            RailSet::open(self.name, incarnation, self.address.as_deref(), !self.dial_only, &settings, &poller, &pool)?;
        if let Err(error) = watching {
            log::info!("rails that appear later will not be noticed: {error}");
        }
        if !self.dial_only && !rails.loopback_only && settings.no_token {
            let port = rails.address.port();
            log::warn!(
                "with POLYRAIL_NO_TOKEN instead of POLYRAIL_TOKEN, anyone who can reach port {port} can use our regions"
            );
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let usable = rails.reports().iter().filter(|rail| rail.unused.is_none()).count();
        let first = cores.min(FIRST_LANES_PER_RAIL * usable).max(1);
        let lane_counts = settings.threads.map_or(LaneCounts { first, most: cores }, LaneCounts::fixed);
        let first_card = Card(rails.card());
        pool.set_width(lane_counts.most);
        let mut context = Context::new(
            settings,
            keyring,
            rails,
            poller,
            &pool,
            lane_counts,
            endpoint.is_some().then(Meters::default),
        );
        context.bulk_only = self.bulk_only;
        let shared = Arc::new(Shared::new(context, pool));
        let published = Mutex::new(endpoint.map(|endpoint| endpoint.publish(Arc::clone(&shared) as _)));
        let engine = Engine { shared, first_card, published, closing: Mutex::default() };
        for _ in 0..engine.shared.workers.least {
            add_worker(&engine.shared).map_err(|error| Error::system("start a thread", error))?;
        }
        Ok(engine)
    }
}
