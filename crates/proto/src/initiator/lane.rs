//! One lane, as its initiator sees it.

use std::collections::VecDeque;
use std::time::Duration;

use super::one_sided::Offload;
use super::pace::Pace;
use super::submission::TransferId;
use super::watch::Watch;
use crate::pairing::Tier;
use crate::target::MAX_UNSETTLED;
use crate::wire::{Op, Request};
use crate::{LaneId, Time};

/// The sizes of slice that suit a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SliceLimits {
    /// The largest, unless it takes along a tail that is too short to go alone.
    pub largest: u64,
    /// The size below which the rail costs much more for each byte, or zero. No slice is cut shorter. Even a rail that
    /// is new, or short of processor time, gets a window of three of these.
    pub efficient: u64,
    /// The lane holds several times as much as latency alone would allow, so that a slow one gets larger slices.
    pub long_queue: bool,
    /// The slices that the lane's device moves alone.
    pub offload: Offload,
}

impl SliceLimits {
    /// For a rail that sends every slice through a byte stream.
    pub const STREAM: Self = Self { largest: 1 << 20, efficient: 0, long_queue: false, offload: Offload::NONE };
}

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

/// How a request travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Manner {
    Sent,
    /// See [`Request::chained`].
    Chained,
    /// See [`Request::one_sided`].
    OneSided,
}

impl Manner {
    pub fn alone(one_sided: bool) -> Self {
        if one_sided { Self::OneSided } else { Self::Sent }
    }
}

/// A request that has no reply yet.
#[derive(Debug)]
pub(super) struct Flight {
    pub id: u64,
    /// `None` for our own pings and fences.
    pub transfer: Option<(TransferId, Class)>,
    pub op: Op,
    pub manner: Manner,
    pub delay_ack: bool,
    pub sent_at: Time,
}

impl Flight {
    /// What sending or posting it costs a thread, as bytes to copy.
    pub fn cost(&self) -> u64 {
        const POSTING_A_RANGE: u64 = 256;
        match &self.op {
            Op::Write(slice) | Op::Read(slice) if self.manner == Manner::OneSided => {
                slice.count() as u64 * POSTING_A_RANGE
            }
            op if op.changes_target() => op.bytes(),
            _ => 0,
        }
    }
}

/// A lane that we have closed and the target may not have.
#[derive(Debug)]
pub(super) struct Unfenced {
    pub lane: LaneId,
    /// It could still change the target. Otherwise the fence only frees the target's end.
    pub owed: bool,
    /// The changes that it may have delivered.
    pub changes: Vec<Flight>,
    /// The lane that carries its fence.
    pub via: Option<LaneId>,
}

#[derive(Debug)]
pub(super) struct Lane {
    pub id: LaneId,
    /// `None` once its rail has gone.
    pub pair: Option<usize>,
    pub tier: Tier,
    pub limits: SliceLimits,
    /// Kept free of bulk.
    pub spare: bool,
    /// It takes no more work, and closes once it has none.
    pub surplus: bool,
    /// How many pairs, its own included, use the busier of its two rails.
    pub rail_sharers: u64,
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
            limits: SliceLimits::STREAM,
            spare,
            surplus: false,
            rail_sharers: 1,
            state: State::Dialling { give_up },
            dialled_at: now,
            opened_at: None,
            pace: Pace::new(Duration::ZERO, false),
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

    pub fn has_bulk(&self) -> bool {
        self.in_flight[Class::Bulk as usize] > 0
    }

    /// Every request below this number has its reply.
    pub fn settled(&self) -> u64 {
        self.flights.front().map_or(self.next_id, |flight| flight.id)
    }

    /// How many of the `waiting` bytes its next slice should have, if its part of the whole transfer is `share`.
    pub fn slice(&self, share: u64, waiting: u64) -> u64 {
        let bytes = share.clamp(1, self.pace.slice(self.limits.largest)).max(self.limits.efficient);
        // What is left must not be too short either.
        if waiting < bytes + self.limits.efficient { waiting } else { bytes }
    }

    fn window(&self) -> u64 {
        self.pace.window().max(self.least_window())
    }

    /// A rail's lanes share it, or together they would overflow a slow rail's queue and hold up every transfer's tail.
    fn least_window(&self) -> u64 {
        match self.limits.efficient {
            0 => 0,
            efficient => 3 * efficient / self.rail_sharers,
        }
    }

    pub fn has_room(&self, class: Class, bytes: u64) -> bool {
        // Bulk may go a little further, and both leave room for what is chained behind a write.
        let most = if class == Class::Small { MAX_UNSETTLED - 256 } else { MAX_UNSETTLED - 8 };
        let held = self.in_flight[class as usize];
        self.next_id - self.settled() < most as u64 && (held == 0 || held + bytes <= self.window())
    }

    /// Queues a request. Returns whether the rail must be told, since it had nothing left to take.
    pub fn push(&mut self, now: Time, transfer: Option<(TransferId, Class)>, op: Op, manner: Manner) -> bool {
        assert!(self.is_up(), "a request was queued on a lane that is not open");
        if self.flights.is_empty() {
            self.watch.start(now);
        }
        if let Some((_, class)) = transfer {
            self.in_flight[class as usize] += op.bytes();
            self.pace.sent(now, op.bytes());
        }
        self.flights.push_back(Flight { id: self.next_id, transfer, op, manner, delay_ack: false, sent_at: now });
        self.next_id += 1;
        self.taken + 1 == self.next_id
    }

    pub fn take_requests(&mut self, out: &mut Vec<Request>) {
        let settled = self.settled();
        let fresh = (self.next_id - self.taken) as usize;
        let requests = self.flights.range(self.flights.len() - fresh..);
        out.extend(requests.map(|flight| Request {
            id: flight.id,
            settled,
            chained: flight.manner == Manner::Chained,
            one_sided: flight.manner == Manner::OneSided,
            delay_ack: flight.delay_ack,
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
        let flight = self.remove(id)?;
        self.pace.answered(now, flight.sent_at, flight.op.bytes());
        self.watch.heard(now);
        Some(flight)
    }

    /// Removes a flight that the rail has taken and will not send. That says nothing of the path.
    pub fn withdraw(&mut self, id: u64) -> Option<Flight> {
        let flight = self.remove(id)?;
        self.pace.withdrawn(flight.op.bytes());
        Some(flight)
    }

    #[inline]
    fn remove(&mut self, id: u64) -> Option<Flight> {
        let at = self.flights.iter().position(|flight| flight.id == id).filter(|_| id < self.taken)?;
        let flight = self.flights.remove(at)?;
        if let Some((_, class)) = flight.transfer {
            self.in_flight[class as usize] -= flight.op.bytes();
        }
        Some(flight)
    }

    /// Whether a request that may have left could still change the target.
    pub fn needs_fence(&self) -> bool {
        self.flights.iter().any(|flight| flight.id < self.taken && flight.op.changes_target())
    }
}
