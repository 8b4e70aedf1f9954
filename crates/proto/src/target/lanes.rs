//! The lanes that initiators have opened to one target, and the fence that closes one.

use std::collections::HashMap;

use super::receipts::Ledger;
use super::session::Session;
use crate::limits::MAX_INBOUND_LANES;
use crate::wire::Reply;
use crate::{LaneId, Time};

/// Open lanes, and the receipts of closed ones. `K` is the engine's name for a connection.
#[derive(Debug)]
pub struct Lanes<K> {
    /// By the initiator's incarnation and its id for the lane.
    open: HashMap<(u64, LaneId), K>,
    ledger: Ledger,
}

/// Where a fence stands.
#[derive(Debug, PartialEq, Eq)]
pub enum Fence<K> {
    /// The lane is still open on this connection. Close that, and ask again.
    Open(K),
    /// The lane applies nothing more. These are the fence's reply and its body.
    Closed(Reply, Vec<u8>),
}

impl<K> Default for Lanes<K> {
    fn default() -> Self {
        Self { open: HashMap::new(), ledger: Ledger::default() }
    }
}

impl<K: Copy> Lanes<K> {
    /// Opens a lane on a connection, unless there are too many or its initiator has one of that id.
    pub fn open(&mut self, connection: K, initiator: u64, lane: LaneId) -> Option<Session> {
        if self.open.len() >= MAX_INBOUND_LANES || self.open.contains_key(&(initiator, lane)) {
            return None;
        }
        self.open.insert((initiator, lane), connection);
        Some(Session::new(initiator, lane))
    }

    /// A lane's connection has closed. Taking its session makes sure that it applies nothing more.
    pub fn close(&mut self, now: Time, session: Session) {
        let was_open = self.open.remove(&(session.initiator, session.lane));
        assert!(was_open.is_some(), "a session was closed at another target than it was opened at");
        self.ledger.close(now, session.initiator, session.lane, session.receipts);
    }

    /// Answers a fence, if its lane has closed.
    pub fn fence(&self, initiator: u64, lane: LaneId) -> Fence<K> {
        if let Some(connection) = self.open.get(&(initiator, lane)) {
            return Fence::Open(*connection);
        }
        let (reply, receipts) = self.ledger.fence(initiator, lane);
        Fence::Closed(reply, receipts)
    }

    /// Drops the receipts of every closed lane, as age and crowding do one by one.
    pub fn forget_receipts(&mut self) {
        self.ledger = Ledger::default();
    }
}
