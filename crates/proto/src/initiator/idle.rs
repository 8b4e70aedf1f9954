//! Deadlines that progress puts off.
//!
//! A transfer with an idle timeout makes progress when the peer acknowledges a request of its own, of a transfer
//! submitted before it, or of one that stands before it on a lane. Replies only leave a mark. The marks are read at
//! each tick, so other transfers pay nothing for this.

use std::collections::BTreeMap;
use std::time::Duration;

use super::TransferId;
use super::lane::Lane;
use super::transfer::Transfer;
use crate::Time;

#[derive(Debug, Default)]
pub(super) struct IdleTimeouts {
    /// Of the transfers under way that have one.
    pub timeouts: BTreeMap<TransferId, Duration>,
    /// The oldest transfer that has made progress since the last tick.
    oldest_served: Option<TransferId>,
    pub progressed_at: Time,
}

impl IdleTimeouts {
    pub fn note_progress(&mut self, id: TransferId) {
        self.oldest_served = Some(self.oldest_served.map_or(id, |oldest| oldest.min(id)));
    }

    /// Reads the marks that replies have left, and puts off the deadlines of the transfers that they speak for.
    pub fn put_off_deadlines<T>(
        &mut self,
        now: Time,
        lanes: &mut [Lane],
        transfers: &mut BTreeMap<TransferId, Box<Transfer<T>>>,
    ) {
        for lane in lanes {
            let delivered = std::mem::take(&mut lane.delivered);
            if delivered && !self.timeouts.is_empty() {
                for (id, _) in lane.flights.iter().filter_map(|flight| flight.transfer) {
                    self.note_progress(id);
                }
            }
        }
        let Some(oldest) = self.oldest_served.take() else { return };
        self.progressed_at = now;
        for (id, timeout) in self.timeouts.range(oldest..) {
            if let Some(transfer) = transfers.get_mut(id) {
                transfer.deadline = now.saturating_add(*timeout);
            }
        }
    }
}
