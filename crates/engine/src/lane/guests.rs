//! The lanes that peers have opened to us, and the fence that closes one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use polyrail_proto::limits::{MAX_HANDSHAKES, MAX_INBOUND_LANES};
use polyrail_proto::pairing::{Failure, FailureKind};
use polyrail_proto::target::{Ledger, Receipts};
use polyrail_proto::wire::Reply;
use polyrail_proto::{LaneId, Time};

use crate::progress::Key;
use crate::shared::Shared;
use crate::sync::lock;

const HANDSHAKE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Guests(Mutex<State>);

#[derive(Default)]
struct State {
    /// Connections in their handshake and when each came, oldest first.
    arriving: BTreeMap<Key, Time>,
    /// By the initiator's incarnation and its id for the lane.
    open: HashMap<(u64, LaneId), Key>,
    ledger: Ledger,
    warned_at: Option<Time>,
}

impl Guests {
    pub fn arrive(&self, shared: &Shared, key: Key) {
        lock(&self.0).arriving.insert(key, shared.now());
        self.expire(shared);
    }

    /// Closes the handshakes that are too old or too many. Returns whether any are left.
    pub fn expire(&self, shared: &Shared) -> bool {
        loop {
            let mut state = lock(&self.0);
            let Some((&key, &since)) = state.arriving.first_key_value() else { return false };
            if state.arriving.len() <= MAX_HANDSHAKES && shared.now() < since + HANDSHAKE {
                return true;
            }
            state.arriving.remove(&key);
            drop(state);
            if let Some(lane) = shared.poller.lane(key) {
                lane.close(shared, Failure::new(FailureKind::Silent, "it did not finish its handshake"));
            }
        }
    }

    /// Counts a connection as an open lane, unless there are too many.
    pub(super) fn admit(&self, key: Key, initiator: u64, lane: LaneId) -> bool {
        let mut state = lock(&self.0);
        if state.open.len() >= MAX_INBOUND_LANES || state.open.contains_key(&(initiator, lane)) {
            return false;
        }
        state.arriving.remove(&key);
        state.open.insert((initiator, lane), key);
        true
    }

    /// A connection has closed during its handshake.
    pub(super) fn turn_away(&self, shared: &Shared, key: Key, failure: &Failure) {
        let (mut state, now) = (lock(&self.0), shared.now());
        state.arriving.remove(&key);
        // At most a line a second, so that strangers cannot fill the log.
        if failure.kind >= FailureKind::Full && state.warned_at.is_none_or(|at| now > at + Duration::from_secs(1)) {
            state.warned_at = Some(now);
            drop(state);
            log::warn!("refused a connection: {failure}");
        }
    }

    /// An open lane has closed, and applies nothing more.
    pub(super) fn depart(&self, shared: &Shared, initiator: u64, lane: LaneId, receipts: Receipts) {
        let mut state = lock(&self.0);
        state.open.remove(&(initiator, lane));
        state.ledger.close(shared.now(), initiator, lane, receipts);
    }

    /// Closes a lane and returns the fence's reply. `None` while another thread is still inside that lane: the caller
    /// holds a lane itself, and two fences that waited for each other would never end.
    pub(super) fn fence(&self, shared: &Shared, initiator: u64, lane: LaneId) -> Option<(Reply, Vec<u8>)> {
        let open = lock(&self.0).open.get(&(initiator, lane)).copied();
        if let Some(lane) = open.and_then(|key| shared.poller.lane(key)) {
            lane.condemn(shared);
        }
        let state = lock(&self.0);
        (!state.open.contains_key(&(initiator, lane))).then(|| state.ledger.fence(initiator, lane))
    }
}
