//! One lane, as its initiator sees it.

use std::collections::VecDeque;
use std::time::Duration;

use super::job::{Op, Request, TransferId};
use super::pace::Pace;
use super::watch::Watch;
use crate::pairing::Tier;
use crate::slice::ALWAYS_COPIED;
use crate::target::MAX_UNSETTLED;
use crate::{LaneId, Time};

/// A fabric copies a short slice through messages, at several times the cost of lending it. So a rail that is new or
/// short of processor time is never held to less than three of these.
const WORTH_LENDING: u64 = 2 * ALWAYS_COPIED;

/// Small transfers go first, and have a window of their own so that neither class starves the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Small,
    Bulk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Dialling {
        give_up: Time,
    },
    Up,
    /// We have asked for it to be closed. It may touch local memory until it is.
    Closing,
}

/// A request that has no reply yet.
#[derive(Debug)]
pub(super) struct Flight {
    pub id: u64,
    /// `None` for our own pings and fences.
    pub transfer: Option<(TransferId, Class)>,
    pub op: Op,
    pub chained: bool,
    pub unhurried: bool,
    pub sent_at: Time,
}

#[derive(Debug)]
pub(super) struct Lane {
    pub id: LaneId,
    /// `None` once its rail has gone.
    pub pair: Option<usize>,
    pub tier: Tier,
    /// Kept free of bulk.
    pub spare: bool,
    /// How many pairs, its own included, use the more crowded of its two rails.
    pub crowd: u64,
    pub state: State,
    pub dialled_at: Time,
    pub opened_at: Option<Time>,
    pub pace: Pace,
    pub watch: Watch,
    pub flights: VecDeque<Flight>,
    pub next_id: u64,
    /// Requests below this number have been handed to the rail.
    pub taken: u64,
    /// It has carried some of a transfer since the last tick.
    pub delivered: bool,
    in_flight: [u64; 2],
}

impl Lane {
    pub fn new(id: LaneId, pair: usize, tier: Tier, spare: bool, now: Time, give_up: Time) -> Self {
        Self {
            id,
            pair: Some(pair),
            tier,
            spare,
            crowd: 1,
            state: State::Dialling { give_up },
            dialled_at: now,
            opened_at: None,
            pace: Pace::new(Duration::ZERO),
            watch: Watch::new(now),
            flights: VecDeque::new(),
            next_id: 0,
            taken: 0,
            delivered: false,
            in_flight: [0; 2],
        }
    }

    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }

    /// Every request below this number has its reply.
    pub fn settled(&self) -> u64 {
        self.flights.front().map_or(self.next_id, |flight| flight.id)
    }

    /// The largest slice that it should carry. On one host a slice is one copy, shared among the cores.
    pub fn slice(&self) -> u64 {
        match self.tier {
            Tier::Host => self.pace.slice(16 << 20),
            Tier::Fabric => self.pace.slice(4 << 20).max(self.least_window().min(WORTH_LENDING)),
            _ => self.pace.slice(1 << 20),
        }
    }

    fn window(&self) -> u64 {
        self.pace.window().max(self.least_window())
    }

    /// A rail's lanes share it, or together they would overflow a slow rail's queue and hold up every transfer's tail.
    fn least_window(&self) -> u64 {
        if self.tier == Tier::Fabric { 3 * WORTH_LENDING / self.crowd } else { 0 }
    }

    pub fn has_room(&self, class: Class, bytes: u64) -> bool {
        // Bulk may go a little further, and both leave room for what is chained behind a write.
        let most = if class == Class::Small { MAX_UNSETTLED - 256 } else { MAX_UNSETTLED - 8 };
        let held = self.in_flight[class as usize];
        self.next_id - self.settled() < most as u64 && (held == 0 || held + bytes <= self.window())
    }

    /// Queues a request. Returns whether the rail must be told, since it had nothing left to take.
    pub fn push(&mut self, now: Time, transfer: Option<(TransferId, Class)>, op: Op, chained: bool) -> bool {
        if self.flights.is_empty() {
            self.watch.start(now);
        }
        if let Some((_, class)) = transfer {
            self.in_flight[class as usize] += op.bytes();
            self.pace.sent(now, op.bytes());
        }
        self.flights.push_back(Flight { id: self.next_id, transfer, op, chained, unhurried: false, sent_at: now });
        self.next_id += 1;
        self.taken + 1 == self.next_id
    }

    pub fn take_requests(&mut self, out: &mut Vec<Request>) {
        let (settled, fresh) = (self.settled(), (self.next_id - self.taken) as usize);
        let requests = self.flights.range(self.flights.len() - fresh..);
        out.extend(requests.map(|flight| Request {
            id: flight.id,
            settled,
            chained: flight.chained,
            unhurried: flight.unhurried,
            op: flight.op.clone(),
        }));
        self.taken = self.next_id;
    }

    /// Bytes have come. On a stream they belong to the oldest request, and on a fabric to any.
    pub fn heard(&mut self, now: Time) {
        self.watch.heard(now);
        if self.tier != Tier::Fabric && self.flights.front().is_some_and(|flight| matches!(flight.op, Op::Read(_))) {
            self.delivered = true;
        }
    }

    /// Removes the flight that a reply names, if the rail has taken it.
    pub fn land(&mut self, now: Time, id: u64) -> Option<Flight> {
        let at = self.flights.iter().position(|flight| flight.id == id).filter(|_| id < self.taken)?;
        let flight = self.flights.remove(at)?;
        if let Some((_, class)) = flight.transfer {
            self.in_flight[class as usize] -= flight.op.bytes();
        }
        self.pace.answered(now, flight.sent_at, flight.op.bytes());
        self.watch.heard(now);
        Some(flight)
    }

    /// Whether a request that may have left could still change the target.
    pub fn needs_fence(&self) -> bool {
        self.flights.iter().any(|flight| flight.id < self.taken && flight.op.changes_target())
    }
}
