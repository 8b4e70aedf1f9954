//! Letting a caller that waits or polls drive a lane itself, with no hand-off to a worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use polyrail_proto::Time;
use polyrail_proto::initiator::TransferId;

use super::{Link, State};
use crate::lane::Holder;
use crate::progress::nanos;
use crate::shared::Shared;
use crate::spin::SPIN;
use crate::sync::lock;

/// How often the timer looks at a claimed lane, and how long its caller may have been away.
const CHECK: Duration = Duration::from_millis(1);
const AWAY: Duration = Duration::from_micros(400);

impl Link {
    /// Drives the lane of a transfer once, and returns whether that made progress. Callers hold one lane at most, which
    /// leaves the rest to workers on other cores. One that only polls now and then (not `staying`) holds none.
    pub fn drive(&self, shared: &Shared, now: Time, transfer: TransferId, small: bool, staying: bool) -> bool {
        let attended_at = self.attended_at.swap(nanos(now), Relaxed);
        let staying = staying || nanos(now) < attended_at + nanos(SPIN);
        let mut state = lock(&self.state);
        let State { initiator, lanes, claimed, .. } = &mut *state;
        let mut own = initiator.lane_of(transfer).and_then(|id| Some((id, lanes.get(&id)?)));
        let mut dropped = None;
        if let Some((id, lane)) = own {
            if claimed.as_ref().is_some_and(|(held, _)| *held == id) {
                own = None;
            } else if staying && claimed.as_ref().is_none_or(|(held, _)| !initiator.is_busy(*held)) {
                (own, dropped) = (None, claimed.replace((id, Arc::clone(lane))));
                self.wake_by(shared, now, now + CHECK);
            }
        }
        let own = own.filter(|_| small).map(|(_, lane)| Arc::clone(lane));
        let held =
            claimed.as_ref().map(|(_, lane)| Arc::clone(lane)).inspect(|lane| lane.custody.claim(&shared.poller));
        drop(state);
        if let Some((_, lane)) = dropped {
            lane.sleep(shared, Holder::Caller);
        }
        own.is_some_and(|lane| lane.run(shared)) || held.is_some_and(|lane| lane.run(shared))
    }

    pub fn claimed_lane_awaits_bulk(&self) -> bool {
        let claimed = lock(&self.state).claimed.clone();
        claimed.is_some_and(|(_, lane)| lane.awaits_bulk())
    }

    /// Gives the claimed lane back to the workers.
    pub fn release(&self, shared: &Shared) {
        let claimed = lock(&self.state).claimed.take();
        if let Some((_, lane)) = claimed {
            lane.sleep(shared, Holder::Caller);
        }
    }

    pub(super) fn take_back_if_left(&self, shared: &Shared) {
        let Some((_, lane)) = lock(&self.state).claimed.clone() else { return };
        let now = shared.now();
        if nanos(now) < self.attended_at.load(Relaxed) + nanos(AWAY) || lane.is_driven() {
            self.wake_by(shared, now, now + CHECK);
        } else {
            self.release(shared);
        }
    }
}
