//! Deadlines that progress puts off.
//!
//! A transfer with an idle timeout makes progress when the peer acknowledges a request of its own, of a transfer
//! submitted before it, or of one that stands before it on a lane. Replies only leave a mark. The marks are read at
//! each tick, so other transfers pay nothing for this.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Initiator, TransferId};
use crate::Time;

#[derive(Debug, Default)]
pub(super) struct IdleTimeouts {
    /// Of the transfers under way that have one.
    pub timeouts: BTreeMap<TransferId, Duration>,
    /// The oldest transfer that has made progress since the last tick.
    oldest_served: Option<TransferId>,
    progressed_at: Time,
}

impl IdleTimeouts {
    pub fn note_progress(&mut self, id: TransferId) {
        self.oldest_served = Some(self.oldest_served.map_or(id, |oldest| oldest.min(id)));
    }
}

impl<T> Initiator<T> {
    /// The last tick that found progress in any transfer.
    pub fn progressed_at(&self) -> Time {
        self.idle.progressed_at
    }

    pub(super) fn put_off_idle_deadlines(&mut self, now: Time) {
        for lane in &mut self.lanes {
            let delivered = std::mem::take(&mut lane.delivered);
            if delivered && !self.idle.timeouts.is_empty() {
                for (id, _) in lane.flights.iter().filter_map(|flight| flight.transfer) {
                    self.idle.note_progress(id);
                }
            }
        }
        let Some(oldest) = self.idle.oldest_served.take() else { return };
        self.idle.progressed_at = now;
        for (id, timeout) in self.idle.timeouts.range(oldest..) {
            if let Some(transfer) = self.transfers.get_mut(id) {
                transfer.deadline = now.saturating_add(*timeout);
            }
        }
    }
}
