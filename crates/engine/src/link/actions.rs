//! Carrying out what a link's initiator decides.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use polyrail_proto::LaneId;
use polyrail_proto::initiator::Action;
use polyrail_proto::pairing::Route;
use polyrail_proto::slice::ALWAYS_COPIED;
use polyrail_proto::wire::Card;

use super::state::{Link, State};
use super::zeroing::zero_destinations;
use crate::base::driver::Driver;
use crate::base::error::Error;
use crate::base::sync::lock;
use crate::lane::broken::Broken;
use crate::lane::context::Context;
use crate::lane::drive::{Lane, Reach};
use crate::lane::events::LaneEvents;
use crate::metrics::meters::RailMeter;

impl Link {
    /// Carries out the initiator's actions.
    pub fn act(&self, context: &Context) {
        // Bulk that this thread sends itself waits until the other lanes' workers have been woken.
        let mut own_bulk = None;
        loop {
            let mut state = lock(&self.state);
            let Some(action) = state.initiator.poll() else {
                drop(state);
                let Some(lane) = own_bulk.take() else { return };
                send_now(context, &lane);
                continue;
            };
            match action {
                Action::Send(id) => {
                    let Some(lane) = state.lanes.get(&id).cloned() else { continue };
                    let bulk = state.initiator.untaken_bytes(id) > ALWAYS_COPIED;
                    drop(state);
                    lane.driver.add_work();
                    match lane.driver.current() {
                        _ if !bulk => send_now(context, &lane),
                        Driver::Caller => own_bulk = Some(lane),
                        _ => lane.driver.wake(),
                    }
                }
                Action::Zero(transfer, slices) => {
                    drop(state);
                    // SAFETY: they are a read's, whose transfer is released only once the tickets are quiet.
                    let tickets = unsafe { zero_destinations(context, &slices) };
                    self.report(context, |state, now| match tickets.is_empty() {
                        true => state.initiator.release(now, transfer),
                        false => state.held.push((transfer, tickets)),
                    });
                }
                Action::End(completion, outcome) => {
                    let is_last = own_bulk.is_none() && !state.initiator.has_actions();
                    drop(state);
                    let result = outcome.map_err(|(cause, effect)| Error::ended(&self.name, &cause, effect));
                    let now = context.now();
                    if let Some(meter) = &self.meter {
                        meter.ended(now.saturating_sub(completion.submitted_at), result.is_err());
                    }
                    completion.end(result, now);
                    if is_last {
                        return;
                    }
                }
                // Under the lock, so that a later `Close` finds the lane.
                Action::Dial(id, route) => match self.dial(context, &state.card, id, &route) {
                    Ok(lane) => _ = state.lanes.insert(id, lane),
                    Err(Broken(failure)) => {
                        drop(state);
                        LaneEvents::closed(self, context, id, None, failure);
                    }
                },
                Action::Close(id, failure) => {
                    let Some(lane) = state.lanes.get(&id).cloned() else { continue };
                    drop(state);
                    lane.close(context, failure);
                }
                Action::Failed(route, failure) => {
                    let State { event_log, initiator, .. } = &mut *state;
                    let Some(line) = event_log.failed(&self.name, &route, &failure, initiator.pairs()) else {
                        continue;
                    };
                    drop(state);
                    if let Some(meter) = self.rail_meter(context, &route) {
                        meter.failovers.fetch_add(1, Relaxed);
                    }
                    line.log();
                }
                Action::Opened(id, route) => {
                    let State { event_log, initiator, lanes, meters, .. } = &mut *state;
                    if let Some(meter) = self.rail_meter(context, &route).filter(|_| lanes.contains_key(&id)) {
                        meters.insert(id, meter);
                    }
                    let line = event_log.opened(&self.name, &route, initiator.pairs());
                    drop(state);
                    if let Some(line) = line {
                        line.log();
                    }
                }
            }
        }
    }

    fn rail_meter(&self, context: &Context, route: &Route) -> Option<Arc<RailMeter>> {
        Some(context.meters.as_ref()?.rail(&self.name, route.transport, &route.local))
    }

    fn dial(
        &self,
        context: &Context,
        card: &Card,
        id: LaneId,
        route: &Route,
    ) -> std::result::Result<Arc<Lane>, Broken> {
        let rail = context.rails.kind(route.transport).ok_or(std::io::Error::from(std::io::ErrorKind::Unsupported))?;
        let this = self.this.upgrade().expect("a link lives in its `Arc`");
        Ok(Lane::start(context, &self.lane_table, Arc::clone(rail), rail.dial(route, card)?, Some((this, id, route)))?)
    }
}

fn send_now(context: &Context, lane: &Arc<Lane>) {
    if lane.drive(context, Reach::Send).is_none() {
        lane.driver.wake();
    }
}
