//! The transfers that have something to send, in the order in which they get their turn.

use std::collections::{BTreeMap, BTreeSet};

use super::lane::Class;
use super::submission::{Order, TransferId};
use super::transfer::Transfer;
use crate::ids::LaneId;

/// The transfers that have something to send.
#[derive(Debug, Default)]
pub(super) struct Queues {
    pub small: BTreeSet<TransferId>,
    /// Bulk takes turns between the oldest, which nothing can starve, and the smallest, which nothing should hold up.
    oldest: BTreeSet<TransferId>,
    smallest: BTreeSet<(u64, TransferId)>,
    pub smallest_next: bool,
    /// Transfers from this one on wait behind an ordered one.
    blocked_from: Option<TransferId>,
    /// The lane and number of the last stand-alone notification or atomic. The next follows it there, to keep order.
    pub last_message: Option<(LaneId, u64)>,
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
            Some(Class::Bulk) => {
                self.oldest.remove(&id);
                self.smallest.remove(&(transfer.bytes, id));
            }
            None => {}
        }
        match class {
            Some(Class::Small) => _ = self.small.insert(id),
            Some(Class::Bulk) => {
                self.oldest.insert(id);
                self.smallest.insert((transfer.bytes, id));
            }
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

    pub fn next_bulk(&self) -> Option<TransferId> {
        if self.smallest_next { self.smallest.first().map(|(_, id)| *id) } else { self.oldest.first().copied() }
    }
}
