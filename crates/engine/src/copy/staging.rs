//! One lane's loads from and stores to files and GPUs, as a queue of posted work.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use polyrail_proto::wire::{RemoteSpan, Reply, Status};

use super::devices::{Devices, Outcome, Ticket};
use super::queue::{Completed, WorkQueue};
use crate::base::driver::DriverState;
use crate::memory::payload::Payload;

/// How many slices one lane may be loading, or storing, at a time.
pub(crate) const MOST_STAGED: usize = 8;

pub(crate) struct Staging {
    devices: Arc<Devices>,
    lane: Arc<DriverState>,
    posted: VecDeque<Posted>,
}

struct Posted {
    ticket: Ticket,
    stores: bool,
    has_host_memory: bool,
}

impl Staging {
    pub fn new(devices: &Arc<Devices>, lane: &Arc<DriverState>) -> Self {
        Self { devices: Arc::clone(devices), lane: Arc::clone(lane), posted: VecDeque::new() }
    }

    /// Whether a store that was given up on could still land on what is written to this payload now.
    pub fn has_abandoned_store(&self, payload: &Payload) -> bool {
        !payload.is_in_host_memory() && self.devices.has_abandoned_store(&payload.devices())
    }
}

// SAFETY: a copy that has neither finished nor been kept from starting completes with its ticket, if it stores. A load
// that is left running only reads its regions, which it has pinned.
unsafe impl WorkQueue for Staging {
    fn post(&mut self, payload: Payload, _remote: &[RemoteSpan]) -> io::Result<()> {
        let stores = payload.needs_store();
        let has_host_memory = !payload.is_all_on_devices();
        let ticket = self.devices.post_staged(payload, &self.lane);
        self.posted.push_back(Posted { ticket, stores, has_host_memory });
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Completed>> {
        let Some(outcome) = self.posted.front().and_then(|oldest| oldest.ticket.take_outcome()) else {
            return Ok(None);
        };
        let Posted { ticket, stores, has_host_memory } = self.posted.pop_front().expect("it has just been polled");
        let has_begun = match outcome {
            Outcome::Done(payload) => return Ok(Some(Completed::new(*payload))),
            Outcome::NeverStarted => false,
            Outcome::Abandoned => true,
        };
        // The payload stays with the thread that is stuck in it, so an empty one reports the failure.
        let touched = stores && (has_begun || has_host_memory);
        let mut payload = Payload::default();
        payload.failure = Some(Reply { touched, ..Reply::refusal(Status::Stalled, 0) });
        Ok(Some(Completed { payload, left_running: (stores && has_begun).then_some(ticket), untouched: !touched }))
    }

    fn stop(&mut self) {
        for posted in &self.posted {
            self.devices.give_up(&posted.ticket);
        }
    }
}
