//! Opening the lanes that the pairing wants, and giving up on a peer that refuses them.

use std::time::Duration;

use super::lane::{Lane, SliceLimits, State};
use super::pace::Pace;
use super::{Action, Cause, Initiator, UNUSED};
use crate::pairing::{Failure, FailureKind, Spare, Topology};
use crate::slice::MAX_SLICE_BYTES;
use crate::{LaneId, Time};

/// Shorter than TCP's first retransmission, so that a mended rail is found by a fresh dial within a second.
const CONNECT: Duration = Duration::from_millis(700);
const HANDSHAKE: Duration = Duration::from_secs(10);
/// For this long after a peer has refused us, transfers fail without another dial.
const REFUSAL_STANDS: Duration = Duration::from_millis(100);
const REVIEW: Duration = Duration::from_millis(250);

impl<T> Initiator<T> {
    /// Marks the peer as in use, so that its first lanes are opened.
    pub fn wake(&mut self, now: Time) {
        if self.refusal.as_ref().is_some_and(|(_, at)| now >= *at + REFUSAL_STANDS) {
            self.refusal = None;
            self.pairing.forget_refusals();
        }
        self.replan |= self.lanes.is_empty() || !self.is_in_use(now);
        self.used_at = Some(now);
    }

    /// Opens only one lane, until there is bulk to move or that lane fails. It suits an engine with thousands of
    /// peers, at the price of a slower failover, since no sibling can show that the lane is dead. `choice` picks among
    /// equally fast pairs, so that different peers use different rails.
    pub fn start_with_one_lane(&mut self, choice: u64) {
        self.pairing.single_lane = Some(choice);
    }

    /// The dials that have not been reported as [heard](Initiator::heard).
    pub fn unanswered_dials(&self) -> impl Iterator<Item = LaneId> {
        let is_unanswered =
            |lane: &&Lane| matches!(lane.state, State::Dialling { give_up } if give_up == lane.dialled_at + CONNECT);
        self.lanes.iter().filter(is_unanswered).map(|lane| lane.id)
    }

    /// Either engine's rails have changed.
    pub fn set_topology(&mut self, topology: &Topology) {
        let routes: Vec<_> = self.pairing.pairs.iter().map(|pair| pair.route.clone()).collect();
        let moved = self.pairing.update(topology);
        self.replan = true;
        self.last_silent = None;
        for at in 0..self.lanes.len() {
            let Some(old) = self.lanes[at].pair else { continue };
            self.lanes[at].pair = moved[old];
            if moved[old].is_none() {
                let failure = Failure::new(FailureKind::Lost, "one of its rails went down");
                if self.lanes[at].is_up() {
                    self.actions.push_back(Action::Failed(routes[old].clone(), failure.clone()));
                }
                self.close(at, failure);
            }
        }
    }

    /// A dial has passed its handshake, on a rail with these limits.
    pub fn opened(&mut self, now: Time, lane: LaneId, limits: SliceLimits) {
        let longest = limits.largest + limits.efficient;
        assert!(limits.efficient <= limits.largest && longest <= MAX_SLICE_BYTES, "unusable limits: {limits:?}");
        let Some(lane) = self.lane_mut(lane).filter(|lane| matches!(lane.state, State::Dialling { .. })) else {
            return;
        };
        let Some(pair) = lane.pair else { return };
        lane.state = State::Up;
        lane.opened_at = Some(now);
        lane.limits = limits;
        // The handshake took at least two round trips.
        lane.pace = Pace::new(now.saturating_sub(lane.dialled_at) / 2, limits.long_queue);
        let id = lane.id;
        self.pairing.opened(pair);
        self.actions.push_back(Action::Opened(id, self.pairing.pairs[pair].route.clone()));
        self.note_reconnection(now, pair);
        self.replan = true;
        self.refusal = None;
    }

    pub(super) fn dial_connected(&mut self, at: usize) {
        let lane = &mut self.lanes[at];
        lane.state = State::Dialling { give_up: lane.dialled_at + HANDSHAKE };
        if let Some(pair) = lane.pair {
            self.pairing.connected(pair);
        }
    }

    pub(super) fn dial(&mut self, now: Time) {
        if !self.is_in_use(now) || self.refusal.is_some() {
            return;
        }
        let spare = match self.lanes.iter().find(|lane| lane.spare) {
            None => Spare::Wanted,
            Some(lane) => lane.pair.filter(|_| lane.opened_at.is_some()).map_or(Spare::Unwanted, Spare::On),
        };
        for (index, spare) in self.pairing.plan(now, spare) {
            let (id, pair) = (self.next_lane, &self.pairing.pairs[index]);
            self.next_lane += 1;
            self.lanes.push(Lane::new(id, index, pair.tier, spare, now, now + CONNECT));
            self.actions.push_back(Action::Dial(id, pair.route.clone()));
        }
        if let Some(failure) = self.pairing.refusal(now) {
            self.abandon_all(now, &Cause::Unreachable(failure.clone()));
            self.refusal = Some((failure, now));
        }
    }

    pub(super) fn tend_pairs(&mut self, now: Time) {
        self.replan = true;
        for at in 0..self.lanes.len() {
            if matches!(self.lanes[at].state, State::Dialling { give_up } if now >= give_up) {
                self.close(at, Failure::new(FailureKind::Silent, "no answer"));
            }
        }
        if self.queues.has_bulk() && now >= self.reviewed_at + REVIEW {
            self.reviewed_at = now;
            self.pairing.review();
        }
        self.scale(now);
        if self.pairing.wide && self.transfers.is_empty() && self.used_at.is_some_and(|at| now >= at + UNUSED) {
            self.narrow();
        }
    }
}
