//! `polyrail master`, `polyrail hold` and `polyrail store`.

mod drain;
pub mod hold;
pub mod master;
mod objects;
mod replay;
mod status;
mod trace;
mod watched;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use polyrail::{Engine, EngineBuilder, Settings};
use polyrail_store::{ErrorKind, Store, StoreBuilder};

use crate::net;

const LOOPBACK: &str = "127.0.0.1";
const MOST_SECONDS: f64 = 1e9;

/// Put, get and inspect objects in pooled memory
#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    after_help = "\
A store is one master, which knows where each object is, and any number of
holders, which lend the memory. When the pool is full, objects are evicted.

Examples:
  polyrail master &                       on this machine, for a first try
  polyrail hold 1G &
  polyrail store put weights model.bin
  polyrail store get weights -o copy.bin
  polyrail store status --json

For a master elsewhere, add --master node1 and set its POLYRAIL_TOKEN."
)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Put(objects::PutOptions),
    Get(objects::GetOptions),
    Ls(objects::ListOptions),
    Rm(objects::RemoveOptions),
    Status(status::Options),
    Drain(drain::Options),
    Replay(replay::Options),
}

pub fn run(options: &Options) -> Result<()> {
    match &options.command {
        Command::Put(options) => objects::put(options),
        Command::Get(options) => objects::get(options),
        Command::Ls(options) => objects::list(options),
        Command::Rm(options) => objects::remove(options),
        Command::Status(options) => status::run(options),
        Command::Drain(options) => drain::run(options),
        Command::Replay(options) => replay::run(options),
    }
}

/// Where the master is.
#[derive(clap::Args)]
struct Cluster {
    /// The master (port 50051 if none is given), several joined by commas, or etcd://HOST:PORT[/CLUSTER]
    #[arg(short, long, value_name = "HOST[:PORT]", default_value = LOOPBACK)]
    master: String,
}

impl Cluster {
    /// The loopback address to use, if that is where every master is.
    fn loopback(&self) -> Option<&'static str> {
        let master = self.master.trim();
        let hosts = master.strip_prefix("etcd://").map_or(master, |rest| rest.split('/').next().unwrap_or(rest));
        // A bad address is for the store to name.
        let addresses = hosts.split([',', ';']).flat_map(polyrail::resolve).flatten().collect::<Vec<_>>();
        let is_v6 = !addresses.is_empty() && addresses.iter().all(SocketAddr::is_ipv6);
        addresses
            .iter()
            .all(|address| address.ip().is_loopback() || address.ip().is_unspecified())
            .then_some(if is_v6 { "::1" } else { LOOPBACK })
    }

    fn builder(&self, engine: EngineBuilder, settings: Settings) -> Result<StoreBuilder> {
        let engine = Arc::new(engine.settings(settings).start()?);
        Ok(Store::builder(&self.master).settings(net::settings()?).engine(engine))
    }

    /// Connects a client that lends nothing, and so accepts no connection.
    fn client(&self) -> Result<Store> {
        let engine = Engine::builder().dial_only().listen(self.loopback().unwrap_or(net::EVERY_INTERFACE));
        connect(self.builder(engine, net::settings()?)?)
    }
}

fn connect(builder: StoreBuilder) -> Result<Store> {
    match builder.connect() {
        Err(error) if error.kind() == ErrorKind::NoMaster => {
            bail!("{error}; is `polyrail master` running, and does --master name it?")
        }
        store => Ok(store?),
    }
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MOST_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).with_context(|| format!("expected a number from 0 to {MOST_SECONDS}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_masters_on_loopback_keep_a_client_there() {
        let loopback = |master: &str| Cluster { master: master.into() }.loopback();
        for master in ["127.0.0.1", "0.0.0.0", "127.0.0.1:1,127.0.0.2", "etcd://127.0.0.1:2379;[::1]:2379/blue"] {
            assert_eq!(loopback(master), Some(LOOPBACK));
        }
        assert_eq!(loopback("[::1]:9"), Some("::1"));
        for master in ["10.0.0.1", "127.0.0.1,10.0.0.1:9", "etcd://10.0.0.1:2379/blue"] {
            assert_eq!(loopback(master), None);
        }
    }
}
