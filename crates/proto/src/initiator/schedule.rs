//! Dealing slices out to lanes.
//!
//! Each slice goes to the lane that would deliver it first, among those whose window has room. Lanes far from
//! the memory are handicapped, so they get work only once the near ones have a queue.

use std::collections::{BTreeMap, BTreeSet};

use super::lane::{Class, Lane};
use super::transfer::{SMALL, Transfer};
use super::{Action, Initiator, Op, Order, TransferId};
use crate::{LaneId, Time};

/// This much bulk at once counts as load, and opens more lanes.
const LOAD: u64 = 256 << 10;

/// The transfers that have something to send.
#[derive(Debug, Default)]
pub(super) struct Queues {
    small: BTreeSet<TransferId>,
    /// Bulk takes turns between the oldest, which nothing can starve, and the smallest, which nothing should hold up.
    oldest: BTreeSet<TransferId>,
    smallest: BTreeSet<(u64, TransferId)>,
    smallest_next: bool,
    /// Transfers from this one on wait behind an ordered one.
    blocked_from: Option<TransferId>,
    /// The lane and number of the last stand-alone notification or atomic. The next follows it there, to keep order.
    last_message: Option<(LaneId, u64)>,
}

impl Queues {
    /// Puts a transfer in the queue where it now belongs, if any.
    pub fn file<T>(&mut self, id: TransferId, transfer: &mut Transfer<T>, lives: bool) {
        let blocked = transfer.order != Order::Any || self.blocked_from.is_some_and(|from| id >= from);
        let class = transfer.ready().filter(|_| lives && !blocked);
        let was = std::mem::replace(&mut transfer.queued, class);
        if was == class {
            return;
        }
        match was {
            Some(Class::Small) => _ = self.small.remove(&id),
            Some(Class::Bulk) => _ = (self.oldest.remove(&id), self.smallest.remove(&(transfer.bytes, id))),
            None => {}
        }
        match class {
            Some(Class::Small) => _ = self.small.insert(id),
            Some(Class::Bulk) => _ = (self.oldest.insert(id), self.smallest.insert((transfer.bytes, id))),
            None => {}
        }
    }

    /// Moves the barrier, and queues the transfers that it lets go.
    pub fn unblock<T>(&mut self, barrier: Option<TransferId>, transfers: &mut BTreeMap<TransferId, Box<Transfer<T>>>) {
        if let Some(from) = std::mem::replace(&mut self.blocked_from, barrier) {
            for (id, transfer) in transfers.range_mut(from..barrier.unwrap_or(TransferId::MAX)) {
                self.file(*id, transfer, true);
            }
        }
    }

    pub fn has_bulk(&self) -> bool {
        !self.oldest.is_empty()
    }

    fn next_bulk(&self) -> Option<TransferId> {
        if self.smallest_next { self.smallest.first().map(|(_, id)| *id) } else { self.oldest.first().copied() }
    }
}

impl<T> Initiator<T> {
    pub(super) fn dispatch(&mut self, now: Time) {
        if self.fence_is_owed() {
            return;
        }
        while let Some(&id) = self.queues.small.first()
            && self.send_next(now, id, Class::Small)
        {}
        while let Some(id) = self.queues.next_bulk()
            && self.send_next(now, id, Class::Bulk)
        {
            self.queues.smallest_next ^= true;
        }
        let loaded =
            || self.queues.has_bulk() && self.transfers.values().take(64).map(|it| it.bytes).sum::<u64>() >= LOAD;
        if !self.pairing.wide && loaded() {
            self.widen(now);
        }
    }

    pub(super) fn count_crowds(&mut self) {
        let crowds = self.pairing.crowds();
        self.lanes.iter_mut().for_each(|lane| lane.crowd = lane.pair.map_or(1, |pair| crowds[pair]));
    }

    /// The lanes that a class may use: those of the best tier, without the spare for bulk, and without those on
    /// trial. Each condition gives way if it would leave none.
    pub(super) fn eligible(&self, class: Class) -> impl Iterator<Item = (usize, &Lane)> + Clone {
        let standing = move |lane: &Lane| (lane.tier, class == Class::Bulk && lane.spare, lane.watch.on_trial);
        let best = self.lanes.iter().filter(|lane| lane.is_up()).map(standing).min();
        self.lanes.iter().enumerate().filter(move |(_, lane)| lane.is_up() && Some(standing(lane)) == best)
    }

    /// The lane for a transfer's next request, and the most bytes that it should carry.
    fn choose(&self, transfer: &Transfer<T>, class: Class) -> Option<(usize, u64)> {
        let waiting = transfer.next_bytes();
        if transfer.is_message()
            && let Some((lane, id)) = self.queues.last_message
            && let Some(at) = self.position(lane).filter(|at| self.lanes[*at].settled() <= id)
        {
            return (self.lanes[at].is_up() && self.lanes[at].has_room(class, 0)).then_some((at, 0));
        }
        let lanes = self.eligible(class);
        let total_rate: f64 =
            if class == Class::Bulk { lanes.clone().map(|(_, lane)| lane.pace.rate()).sum() } else { 0.0 };
        let sized = lanes.map(|(at, lane)| {
            let bytes = match class {
                Class::Small => waiting,
                Class::Bulk => {
                    let share = (transfer.bytes as f64 * lane.pace.rate() / total_rate) as u64;
                    share.next_multiple_of(SMALL).clamp(1, lane.slice()).min(waiting)
                }
            };
            (at, lane, bytes)
        });
        let with_room = sized.filter(|(_, lane, bytes)| lane.has_room(class, *bytes));
        let handicap = |lane: &Lane| lane.pair.map_or(1.0, |pair| self.pairing.pairs[pair].handicap(&transfer.places));
        let timed = with_room.map(|(at, lane, bytes)| (at, bytes, lane.pace.finish(bytes) * handicap(lane)));
        timed.min_by(|a, b| a.2.total_cmp(&b.2)).map(|(at, bytes, _)| (at, bytes))
    }

    /// Sends a queued transfer's next request. Returns false if no lane has room for it.
    fn send_next(&mut self, now: Time, id: TransferId, class: Class) -> bool {
        let Some((at, bytes)) = self.transfers.get(&id).and_then(|transfer| self.choose(transfer, class)) else {
            return false;
        };
        let (lane, Some(transfer)) = (&mut self.lanes[at], self.transfers.get_mut(&id)) else { return false };
        let Some(op) = transfer.next(bytes) else { return false };
        if transfer.is_message() {
            self.queues.last_message = Some((lane.id, lane.next_id));
        }
        if transfer.out == 1 {
            transfer.lane = Some(lane.id);
        }
        let chain = transfer.chain_behind(&op);
        if lane.push(now, Some((id, class)), op, false) {
            self.actions.push_back(Action::Send(lane.id));
        }
        if let Some(flight) = lane.flights.back_mut().filter(|_| transfer.unhurried) {
            flight.unhurried = matches!(flight.op, Op::Notify(_));
        }
        for step in std::iter::from_fn(|| transfer.next_step()).take(chain) {
            lane.push(now, Some((id, class)), step, true);
        }
        self.queues.file(id, transfer, true);
        true
    }
}
