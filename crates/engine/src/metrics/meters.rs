//! What an engine counts, if it is watched. A lane finds its meter when it opens, and then only adds to atomics.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use polyrail_proto::Time;
use polyrail_proto::initiator::Delivery;
use polyrail_proto::wire::Transport;

use super::page::{Histogram, Page};
use crate::base::sync::lock;

/// Beyond this many in use, further peers share the name `OTHERS`.
const MOST_METERS: usize = 1024;
const OTHERS: &str = "(others)";
/// How long a meter outlasts its users, so that its last counts are scraped and a peer that returns finds it.
const LINGER: Duration = Duration::from_secs(300);

/// One peer's traffic over one of our rails.
#[derive(Default)]
pub(crate) struct RailMeter {
    written: AtomicU64,
    read: AtomicU64,
    written_by_peer: AtomicU64,
    read_by_peer: AtomicU64,
    requests: Histogram,
    pub retries: AtomicU64,
    pub failovers: AtomicU64,
}

impl RailMeter {
    pub fn delivered(&self, Delivery { writes, bytes, took }: Delivery) {
        if writes { &self.written } else { &self.read }.fetch_add(bytes, Relaxed);
        self.requests.observe(took);
    }

    pub fn served(&self, writes: bool, bytes: usize) {
        if writes { &self.written_by_peer } else { &self.read_by_peer }.fetch_add(bytes as u64, Relaxed);
    }
}

/// Our transfers to one peer.
#[derive(Default)]
pub(crate) struct PeerMeter {
    transfers: Histogram,
    failures: AtomicU64,
}

impl PeerMeter {
    pub fn ended(&self, took: Duration, failed: bool) {
        self.transfers.observe(took);
        if failed {
            self.failures.fetch_add(1, Relaxed);
        }
    }
}

#[derive(Default)]
pub(crate) struct Meters {
    rails: Mutex<Table<(String, String), RailMeter>>,
    peers: Mutex<Table<(), PeerMeter>>,
}

impl Meters {
    pub fn rail(&self, peer: &str, transport: Transport, rail: &str) -> Arc<RailMeter> {
        lock(&self.rails).get(peer, (transport.to_string(), rail.to_owned()))
    }

    pub fn peer(&self, peer: &str) -> Arc<PeerMeter> {
        lock(&self.peers).get(peer, ())
    }
}

/// Meters by their peer's name and whatever else tells them apart.
struct Table<K, M>(BTreeMap<(String, K), Entry<M>>);

#[derive(Default)]
struct Entry<M> {
    meter: Arc<M>,
    /// When a scrape first found it without a user.
    unused_since: Option<Time>,
}

impl<M> Entry<M> {
    fn users(&self) -> usize {
        Arc::strong_count(&self.meter) - 1
    }
}

impl<K, M> Default for Table<K, M> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone, M: Default> Table<K, M> {
    fn get(&mut self, peer: &str, rest: K) -> Arc<M> {
        let mut key = (peer.to_owned(), rest);
        if self.0.len() >= MOST_METERS && !self.0.contains_key(&key) {
            let unused = self.0.iter().filter(|(_, entry)| entry.users() == 0);
            match unused.min_by_key(|(_, entry)| entry.unused_since.unwrap_or(Time::MAX)).map(|(key, _)| key.clone()) {
                Some(oldest) => _ = self.0.remove(&oldest),
                None => key.0 = OTHERS.to_owned(),
            }
        }
        let entry = self.0.entry(key).or_default();
        entry.unused_since = None;
        Arc::clone(&entry.meter)
    }

    /// Drops those that have lingered long enough, and lists the rest with how many users each has.
    fn list(&mut self, now: Time) -> Vec<((String, K), usize, Arc<M>)> {
        self.0.retain(|_, entry| entry.users() > 0 || now < *entry.unused_since.get_or_insert(now) + LINGER);
        self.0.iter().map(|(key, entry)| (key.clone(), entry.users(), Arc::clone(&entry.meter))).collect()
    }
}

impl Meters {
    /// Adds the counts of the engine of this name.
    pub fn measure(&self, engine: &str, now: Time, page: &mut Page) {
        let engine = ("engine", engine);
        let peers = lock(&self.peers).list(now);
        for ((peer, ()), _, meter) in &peers {
            let (labels, failures) = ([engine, ("peer", peer)], meter.failures.load(Relaxed));
            page.histogram("transfer_seconds", "From a transfer's submission to its end.", &labels, &meter.transfers);
            page.counter("transfer_failures", "Transfers that failed or were cancelled.", &labels, failures);
        }
        let rails = lock(&self.rails).list(now);
        for ((peer, (transport, rail)), lanes, meter) in &rails {
            let labels = [engine, ("peer", peer), ("transport", transport), ("rail", rail)];
            for (side, op, bytes) in [
                ("initiator", "write", &meter.written),
                ("initiator", "read", &meter.read),
                ("target", "write", &meter.written_by_peer),
                ("target", "read", &meter.read_by_peer),
            ] {
                let labels = [&labels[..], &[("side", side), ("op", op)]].concat();
                page.counter("moved_bytes", "Bytes of transfers, without headers.", &labels, bytes.load(Relaxed));
            }
            let [retries, failovers] = [&meter.retries, &meter.failovers].map(|count| count.load(Relaxed));
            page.histogram("request_seconds", "From a lane's taking a request to its reply.", &labels, &meter.requests);
            page.counter("retries", "Requests that a failed lane left to another.", &labels, retries);
            page.counter("failovers", "Times that a pair of rails failed while in use.", &labels, failovers);
            page.gauge("lanes", "Open lanes, dialled by either end.", &labels, *lanes as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(table: &mut Table<(), PeerMeter>, now: Time) -> Vec<String> {
        table.list(now).into_iter().map(|((name, ()), ..)| name).collect()
    }

    #[test]
    fn peers_that_come_and_go_take_bounded_room_and_spare_those_that_stay() {
        let mut table = Table::default();
        let _staying = table.get("staying", ());
        (0..3 * MOST_METERS).for_each(|peer| drop(table.get(&peer.to_string(), ())));
        assert_eq!(names(&mut table, Time::ZERO).len(), MOST_METERS);
        assert_eq!(names(&mut table, LINGER / 2).len(), MOST_METERS);
        assert_eq!(names(&mut table, LINGER), ["staying"]);
    }

    #[test]
    fn too_many_peers_at_once_share_one_meter() {
        let mut table = Table::default();
        let held: Vec<_> = (0..MOST_METERS + 2).map(|peer| table.get(&peer.to_string(), ())).collect();
        assert!(Arc::ptr_eq(&held[MOST_METERS], &held[MOST_METERS + 1]));
        let names = names(&mut table, Time::ZERO);
        assert!(names.len() == MOST_METERS + 1 && names.contains(&OTHERS.to_owned()));
    }
}
