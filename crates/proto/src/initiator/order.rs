//! What ordered transfers and flushes must know of the transfers before them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cause, Order, TransferId};

#[derive(Debug, Default)]
pub(super) struct Sequence {
    /// No transfer from one of these on may start until all before it have ended.
    barriers: BTreeSet<TransferId>,
    /// The ordered transfers and flushes that wait to be the oldest, each with the first failure that it has to report.
    waiting: BTreeMap<TransferId, Option<Cause>>,
    /// The same for the next one to be submitted.
    unreported: Option<Cause>,
}

impl Sequence {
    pub fn submitted(&mut self, id: TransferId, order: Order) {
        if order == Order::After {
            self.barriers.insert(id);
        }
        if order != Order::Any {
            self.waiting.insert(id, self.unreported.take());
        }
    }

    /// A waiting transfer is now the oldest. Returns the failure that it has to report.
    pub fn release(&mut self, id: TransferId) -> Option<Cause> {
        self.waiting.remove(&id).flatten()
    }

    /// A transfer has ended, perhaps with a failure that those after it must hear of. One that was stopped while it
    /// waited passes its barrier and its failure on. `next` gives the id of the transfer after it.
    pub fn ended(&mut self, id: TransferId, failure: Option<&Cause>, next: impl FnOnce() -> TransferId) {
        if self.barriers.remove(&id) {
            self.barriers.insert(next());
        }
        let failure = failure.map(|cause| if let Cause::EarlierFailed(first) = cause { first } else { cause });
        if let Some(cause) = self.release(id).or_else(|| failure.cloned()) {
            let successor = self.waiting.range_mut(id..).next().map_or(&mut self.unreported, |(_, earlier)| earlier);
            successor.get_or_insert(cause);
        }
    }

    /// The first transfer that may not start, given the oldest that is under way.
    pub fn barrier(&mut self, oldest: Option<TransferId>) -> Option<TransferId> {
        while self.barriers.first().is_some_and(|barrier| oldest.is_none_or(|oldest| *barrier <= oldest)) {
            self.barriers.pop_first();
        }
        self.barriers.first().copied()
    }
}
