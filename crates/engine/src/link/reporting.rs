//! Saying which lanes a link uses, and why not the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use polyrail_proto::pairing::{Failure, FailureKind, Pair, Route};

use super::{Link, State};
use crate::shared::Shared;
use crate::sync::lock;
use crate::{LaneReport, Result, Transport};

pub(super) fn log_failure(peer: &str, route: &Route, failure: &Failure) {
    // A peer that exits breaks all its lanes, which is no news. Any transfer that this fails says so itself.
    let level = if failure.kind == FailureKind::Lost { log::Level::Info } else { log::Level::Warn };
    log::log!(level, "the lane from {} to {:?} of {peer:?} failed: {failure}", route.local, route.remote);
}

impl State {
    pub(super) fn warn_of_fallback(&mut self, peer: &str) {
        let pairs = self.initiator.pairs();
        let on_fabric = || pairs.iter().filter(|pair| pair.route.transport.is_fabric());
        if let Some(pair) = on_fabric().next().filter(|_| on_fabric().all(|pair| pair.up == 0))
            && pairs.iter().any(|pair| pair.route.transport == Transport::Tcp && pair.up > 0)
            && !std::mem::replace(&mut self.warned_of_fallback, true)
        {
            let why = pair.why_unused(pairs).unwrap_or_default();
            log::warn!("using TCP to {peer:?} until a lane of the {} rail works: {why}", pair.route.transport);
        }
        let host = pairs.iter().find(|pair| pair.route.transport == Transport::Host && pair.up == 0);
        if let Some(failure) = host.and_then(|pair| pair.failure.as_ref()).filter(|failure| failure.is_answer())
            && !std::mem::replace(&mut self.warned_of_fallback, true)
        {
            log::warn!("using TCP to {peer:?} on this host, since the host rail failed: {failure}");
        }
    }
}

impl Link {
    pub fn lanes(&self, shared: &Shared) -> Vec<LaneReport> {
        let state = lock(&self.state);
        let (pairs, card) = (state.initiator.pairs().to_vec(), Arc::clone(&state.card));
        let lanes: Vec<_> = state.lanes.values().cloned().collect();
        drop(state);
        let note = |transport| {
            let of_kind = lanes.iter().filter(|lane| lane.rail.transport() == transport && transport != Transport::Tcp);
            of_kind.map(|lane| lane.note()).find(|note| !note.is_empty())
        };
        let report = |pair: &Pair| LaneReport {
            transport: pair.route.transport,
            local: pair.route.local.clone(),
            remote: pair.route.remote.clone(),
            up: pair.up,
            note: pair.why_unused(&pairs).or_else(|| note(pair.route.transport)).unwrap_or_default(),
            bytes: pair.bytes,
            dials: pair.dials,
            failures: pair.failures,
        };
        let mut reports: Vec<_> = pairs.iter().map(report).collect();
        for rail in shared.roster.reports().into_iter().filter(|rail| rail.unused.is_none()) {
            let note = match rail.transport {
                _ if pairs
                    .iter()
                    .any(|pair| (pair.route.transport, &pair.route.local) == (rail.transport, &rail.name)) =>
                {
                    continue;
                }
                transport if card.rails.iter().all(|theirs| theirs.transport != transport) => {
                    "the peer has no such rail"
                }
                Transport::Host => "the peer is on another host, or in another network namespace",
                Transport::Ofi | Transport::Ucx => "the peer has no such rail on the same kind of network",
                _ => "the peer has no address of the same family and scope",
            };
            let (transport, local, remote, note) = (rail.transport, rail.name, "-".to_owned(), note.to_owned());
            reports.push(LaneReport { transport, local, remote, up: 0, note, bytes: 0, dials: 0, failures: 0 });
        }
        reports
    }

    /// Opens the lanes that load would, and waits until each has had its first try.
    pub fn survey(self: &Arc<Self>, shared: &Shared, timeout: Duration) -> Result<()> {
        let started = Instant::now();
        loop {
            self.report(shared, |state, now| shared.check_open().map(|()| state.initiator.widen(now)))?;
            self.act(shared);
            let trying = |pair: &Pair| pair.is_dialling() && pair.failure.is_none();
            if started.elapsed() >= timeout || !lock(&self.state).initiator.pairs().iter().any(trying) {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
