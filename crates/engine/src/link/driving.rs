//! Letting a caller that waits or polls drive a lane itself, with no hand-off to a worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use polyrail_proto::Time;
use polyrail_proto::initiator::TransferId;

use super::state::{Link, State};
use crate::base::clock::nanos;
use crate::base::driver::Driver;
use crate::base::spin::SPIN;
use crate::base::sync::lock;
use crate::lane::context::Context;

/// How often the timer looks at a claimed lane, and how long its caller may have been away.
const CHECK: Duration = Duration::from_millis(1);
const AWAY: Duration = Duration::from_micros(400);

impl Link {
    /// Drives the lane of a transfer once, and returns whether that made progress. Callers hold one lane at most, which
    /// leaves the rest to workers on other cores. One that only polls now and then (not `staying`) holds none.
    pub fn drive(&self, context: &Context, now: Time, transfer: TransferId, small: bool, staying: bool) -> bool {
        let driven_at = self.driven_at.swap(nanos(now), Relaxed);
        let staying = staying || nanos(now) < driven_at + nanos(SPIN);
        let mut state = lock(&self.state);
        let State { initiator, lanes, claimed, .. } = &mut *state;
        let mut own = initiator.lane_of(transfer).and_then(|id| Some((id, lanes.get(&id)?)));
        let mut dropped = None;
        if let Some((id, lane)) = own {
            if claimed.as_ref().is_some_and(|(held, _)| *held == id) {
                own = None;
            } else if staying && claimed.as_ref().is_none_or(|(held, _)| !initiator.is_busy(*held)) {
                dropped = claimed.replace((id, Arc::clone(lane)));
                own = None;
                self.wake_by(context, now, now + CHECK);
            }
        }
        let own = own.filter(|_| small).map(|(_, lane)| Arc::clone(lane));
        let held = claimed.as_ref().map(|(_, lane)| Arc::clone(lane)).inspect(|lane| lane.driver.claim());
        drop(state);
        if let Some((_, lane)) = dropped {
            lane.sleep(context, Driver::Caller);
        }
        own.is_some_and(|lane| lane.run(context)) || held.is_some_and(|lane| lane.run(context))
    }

    pub fn claimed_lane_awaits_bulk(&self) -> bool {
        let claimed = lock(&self.state).claimed.clone();
        claimed.is_some_and(|(_, lane)| lane.awaits_bulk())
    }

    /// Gives the claimed lane back to the workers.
    pub fn release(&self, context: &Context) {
        let claimed = lock(&self.state).claimed.take();
        if let Some((_, lane)) = claimed {
            lane.sleep(context, Driver::Caller);
        }
    }

    pub(super) fn take_back_if_left(&self, context: &Context) {
        let Some((_, lane)) = lock(&self.state).claimed.clone() else { return };
        let now = context.now();
        if nanos(now) < self.driven_at.load(Relaxed) + nanos(AWAY) || lane.is_driven() {
            self.wake_by(context, now, now + CHECK);
        } else {
            self.release(context);
        }
    }
}
