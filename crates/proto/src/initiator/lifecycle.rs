//! Starting, ordering, stopping and ending transfers.
//!
//! A transfer ends only when no lane holds a request of its, which is what keeps its local memory quiet afterwards.
//! One that is told to stop first lets those requests finish, then closes their lanes, then waits for the fence.

use std::time::Duration;

use super::transfer::Transfer;
use super::{Action, Cause, Initiator, Job, Order, TransferId};
use crate::Time;
use crate::pairing::{Failure, FailureKind};

/// How long a stopped transfer waits for its replies, and then again for its fence.
const DRAIN: Duration = Duration::from_millis(100);

impl<T> Initiator<T> {
    /// Starts a transfer. The caller keeps to the limit on how many are [`active`](Initiator::active).
    pub fn submit(&mut self, now: Time, mut job: Job, token: T) -> TransferId {
        let id = self.next_transfer;
        self.next_transfer += 1;
        self.wake(now);
        if let Some(timeout) = job.idle_timeout {
            job.deadline = now.saturating_add(timeout);
            self.idle.timeouts.insert(id, timeout);
        }
        let mut transfer = Box::new(Transfer::new(job, token));
        if let Some((failure, _)) = self.verdict.as_ref().filter(|_| transfer.order != Order::Flush) {
            transfer.fail(Cause::Unreachable(failure.clone()));
        }
        self.sequence.submitted(id, transfer.order);
        self.next_due = self.next_due.min(transfer.deadline);
        self.transfers.insert(id, transfer);
        self.update(now, id, |_| {});
        self.release_oldest(now);
        id
    }

    /// Tells a transfer to stop. It ends within two drains, and succeeds if it was too far along.
    pub fn cancel(&mut self, now: Time, id: TransferId, cause: Cause) {
        self.next_due = self.next_due.min(now + DRAIN);
        self.update(now, id, |transfer| {
            transfer.stop.get_or_insert((cause, now));
        });
    }

    /// Stops every transfer without draining, and closes every lane.
    pub fn shut_down(&mut self, now: Time) {
        self.used_at = None;
        self.pairing.narrow();
        for at in 0..self.lanes.len() {
            self.close(at, Failure::new(FailureKind::Retired, "closed"));
        }
        self.abandon_all(now, &Cause::Closed);
    }

    /// Ends every transfer as soon as no lane holds it, without waiting for fences.
    pub(super) fn abandon_all(&mut self, now: Time, cause: &Cause) {
        // Newest first, so that no ending lets an ordered transfer start.
        for id in self.transfers.keys().rev().copied().collect::<Vec<_>>() {
            self.update(now, id, |transfer| {
                transfer.stop.get_or_insert((cause.clone(), now));
                transfer.abandoned = true;
            });
        }
    }

    /// Changes a transfer, if it is still under way, and then queues or ends it.
    pub(super) fn update(&mut self, now: Time, id: TransferId, change: impl FnOnce(&mut Transfer<T>)) {
        if self.apply(now, id, change) {
            self.release_oldest(now);
        }
    }

    /// Returns whether the transfer ended.
    fn apply(&mut self, now: Time, id: TransferId, change: impl FnOnce(&mut Transfer<T>)) -> bool {
        let fence_is_owed = self.fence_is_owed();
        let Some(transfer) = self.transfers.get_mut(&id) else { return false };
        change(transfer);
        // Until the fence is confirmed, something older could still land on what this transfer wrote.
        let sure = transfer.order == Order::Any && !(fence_is_owed && transfer.changes_target);
        let ends = if transfer.is_complete() {
            sure || transfer.abandoned || (transfer.stop.is_some() && transfer.order != Order::Any)
        } else {
            transfer.is_doomed() && transfer.out == 0 && (transfer.unfenced == 0 || transfer.abandoned)
        };
        self.queues.file(id, transfer, !ends);
        if !ends {
            return false;
        }
        let Some(mut transfer) = self.transfers.remove(&id) else { return false };
        self.idle.timeouts.remove(&id);
        if self.used_at.is_some() {
            self.used_at = Some(now);
        }
        let counts = !transfer.is_flush;
        let unconfirmed = transfer.unconfirmed.take();
        let (token, outcome) = transfer.end(sure);
        let failure = outcome.as_ref().err().filter(|_| counts).map(|(cause, _)| cause);
        let next = || self.transfers.range(id..).next().map_or(self.next_transfer, |(next, _)| *next);
        self.sequence.ended(id, failure, next);
        if outcome.is_err() && !unconfirmed.is_empty() {
            self.actions.push_back(Action::Zero(unconfirmed));
        }
        self.actions.push_back(Action::End(token, outcome));
        true
    }

    /// Lets ordered transfers and flushes go on once nothing is before them.
    fn release_oldest(&mut self, now: Time) {
        while let Some((&id, oldest)) = self.transfers.first_key_value()
            && oldest.order != Order::Any
        {
            let earlier = self.sequence.release(id);
            self.apply(now, id, |transfer| {
                transfer.order = Order::Any;
                if let Some(cause) = earlier {
                    transfer.fail(Cause::EarlierFailed(Box::new(cause)));
                }
            });
        }
        let barrier = self.sequence.barrier(self.transfers.keys().next().copied());
        self.queues.unblock(barrier, &mut self.transfers);
    }

    pub(super) fn expire_transfers(&mut self, now: Time) {
        if now < self.next_due {
            return;
        }
        let reachable = self.lanes.iter().any(|lane| lane.is_up());
        let obstacle = self.pairing.explanation().filter(|failure| !reachable && failure.kind > FailureKind::Retired);
        let overdue = obstacle.map_or(Cause::TimedOut, Cause::Unreachable);
        let due = |transfer: &Transfer<T>| transfer.stop.as_ref().map_or(transfer.deadline, |(_, at)| *at + DRAIN);
        let ids = self.transfers.iter().filter(|(_, transfer)| due(transfer) <= now).map(|(id, _)| *id);
        let mut undrained = Vec::new();
        for id in ids.collect::<Vec<_>>() {
            self.update(now, id, |transfer| {
                let (_, stopped_at) = *transfer.stop.get_or_insert((overdue.clone(), now));
                transfer.abandoned |= now >= stopped_at + 2 * DRAIN;
                if now >= stopped_at + DRAIN && transfer.out > 0 {
                    undrained.push(id);
                }
            });
        }
        for at in 0..self.lanes.len() {
            let mut carried = self.lanes[at].flights.iter().filter_map(|flight| flight.transfer);
            if carried.any(|(id, _)| undrained.binary_search(&id).is_ok()) {
                self.close(at, Failure::new(FailureKind::Retired, "closed to end a transfer"));
            }
        }
        self.next_due = self.transfers.values().map(|transfer| due(transfer)).min().unwrap_or(Time::MAX);
    }
}
