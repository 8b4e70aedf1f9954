//! What goes wrong, and how it heals.

use std::time::Duration;

use polyrail_proto::Time;
use polyrail_proto::pairing::{Failure, FailureKind};
use polyrail_proto::slice::ALWAYS_COPIED;
use polyrail_proto::wire::{RailInfo, Reply, ReplyFrame, Rights, Status};

use crate::network::{Item, Link};
use crate::target::Target;
use crate::world::{Event, INITIATOR, Side, TARGET, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A rail loses everything, in one direction or both.
    Cut,
    /// One connection's bytes are held up on the way, in one direction.
    Stall,
    /// One connection's bytes arrive, and its reader leaves them lying.
    StalledReader,
    /// One end of a connection is reset, and the other is not told.
    Reset,
    /// A fence, or its answer, is held up.
    LostFence,
    /// A large slice that was exported cannot be pulled.
    FailedPull,
    /// The target's file or GPU does not answer for a while.
    StalledDevice,
    /// A write's source cannot be read.
    BadSource,
    Pause,
    /// A rail leaves its engine's list, and returns.
    Withdrawal,
    Deregistration,
    Forgetting,
    FullQueue,
    Restart,
}

/// Each as often as it should be drawn.
pub const FAULTS: [(Fault, usize); 14] = [
    (Fault::Cut, 4),
    (Fault::Stall, 6),
    (Fault::StalledReader, 3),
    (Fault::Reset, 4),
    (Fault::LostFence, 1),
    (Fault::FailedPull, 1),
    (Fault::StalledDevice, 1),
    (Fault::BadSource, 1),
    (Fault::Pause, 2),
    (Fault::Withdrawal, 2),
    (Fault::Deregistration, 3),
    (Fault::Forgetting, 2),
    (Fault::FullQueue, 1),
    (Fault::Restart, 1),
];

impl World {
    pub fn inject(&mut self, fault: Fault) {
        let longest = self.pick(&[30, 30, 300, 300, 1500]);
        let (side, until) = (self.rng.usize(0..2), self.now + self.millis(1..longest));
        self.calm_from = self.calm_from.max(until);
        match fault {
            Fault::Cut => self.cut(side, until),
            Fault::Stall | Fault::StalledReader | Fault::Reset => self.disturb_connection(fault, side, until),
            // These strike as their requests go by.
            Fault::LostFence | Fault::FailedPull | Fault::StalledDevice | Fault::BadSource => {}
            Fault::Pause if side == TARGET => self.paused_until[TARGET] = self.paused_until[TARGET].max(until),
            Fault::Pause if self.now >= self.paused_until[INITIATOR] => {
                self.checker.paused(until - self.now);
                self.paused_until[INITIATOR] = until;
            }
            Fault::Pause => {}
            Fault::Withdrawal => self.withdraw(side, until),
            Fault::Deregistration => {
                let incarnation = self.target.incarnation;
                let region = self.rng.usize(..self.memory.regions[incarnation].len());
                self.memory.deregister(incarnation, region);
                self.memory.register(incarnation, Rights::ReadWrite);
            }
            Fault::Forgetting => {
                self.target.open_lanes.forget_receipts();
                self.checker.excuses.ledger_forgot = true;
            }
            Fault::FullQueue => (self.target.queue_full_until, self.checker.excuses.queue_was_full) = (until, true),
            Fault::Restart => self.restart(until),
        }
    }

    /// A rail that faults may take.
    fn expendable_rail(&mut self, side: Side) -> Option<usize> {
        let rail = self.rng.usize(..self.fabric.rails[side].len());
        self.lifeline.is_none_or(|lifeline| lifeline[side] != rail).then_some(rail)
    }

    fn cut(&mut self, side: Side, until: Time) {
        let Some(rail) = self.expendable_rail(side) else { return };
        let until = if self.lifeline.is_some() { Time::MAX } else { until };
        for &to in self.pick(&[&[INITIATOR, TARGET][..], &[INITIATOR], &[TARGET]]) {
            let cut_until = &mut self.network.cut_until[side][rail][to];
            *cut_until = until.max(*cut_until);
        }
    }

    /// Prefers a connection with work on it, where a fault matters.
    fn disturb_connection(&mut self, fault: Fault, side: Side, until: Time) {
        let lanes = &self.engine.lanes;
        let open: Vec<Link> = (0..lanes.len()).filter(|it| lanes[*it].is_open && !lanes[*it].is_closed).collect();
        let busy: Vec<Link> = open.iter().copied().filter(|link| self.is_busy(*link)).collect();
        let Some(link) = self.rng.choice(if busy.is_empty() { open } else { busy }) else { return };
        match fault {
            Fault::StalledReader => self.pipe(link, side).reader_stalled_until = until,
            Fault::Reset if side == TARGET => self.close_inbound(link),
            Fault::Reset => {
                self.pipe(link, TARGET).wire_stalled_until = self.pick(&[Time::ZERO, until]);
                self.start_closing(link, Failure::new(FailureKind::Lost, "reset"));
            }
            _ => self.pipe(link, side).wire_stalled_until = until,
        }
    }

    pub fn strikes(&mut self, fault: Fault, share: f64) -> bool {
        self.is_stormy && self.faults.contains(&fault) && self.chance(share)
    }

    pub fn maybe_lose_fence(&mut self, link: Link) {
        if self.strikes(Fault::LostFence, 0.3) {
            self.checker.saw("a lost fence");
            let (side, until) = (self.rng.usize(0..2), self.now + self.millis(20..400));
            self.pipe(link, side).wire_stalled_until = until;
            self.calm_from = self.calm_from.max(until);
        }
    }

    pub fn maybe_fail_pull(&mut self, bytes: u64) -> Option<Reply> {
        let fails = bytes > ALWAYS_COPIED && self.strikes(Fault::FailedPull, 0.1);
        fails.then(|| {
            self.checker.saw("a failed pull");
            Reply::refusal(Status::Interrupted, 0)
        })
    }

    pub fn maybe_stall(&mut self) -> Option<Reply> {
        self.strikes(Fault::StalledDevice, 0.05).then(|| {
            self.checker.saw("a stalled device");
            Reply::refusal(Status::Stalled, 0)
        })
    }

    pub fn listed_rails(&self, side: Side) -> Vec<RailInfo> {
        let rails = self.fabric.rails[side].iter().zip(&self.withdrawn[side]);
        rails.filter(|(_, withdrawn)| !**withdrawn).map(|(rail, _)| rail.clone()).collect()
    }

    /// An engine always keeps a pair that reaches, since it would otherwise have no way to announce a return.
    fn withdraw(&mut self, side: Side, until: Time) {
        let Some(rail) = self.expendable_rail(side).filter(|rail| *rail != self.kept_pair[side]) else { return };
        if self.rng.bool() {
            self.network.cut_until[side][rail] = self.network.cut_until[side][rail].map(|cut| cut.max(until));
        }
        self.checker.excuses.refusals |= side == TARGET && self.lifeline.is_none();
        self.list_rail(side, rail, false);
        self.schedule(until, Event::Return(side, rail));
    }

    pub fn list_rail(&mut self, side: Side, rail: usize, listed: bool) {
        self.withdrawn[side][rail] = !listed;
        if side == INITIATOR {
            return self.schedule(self.now, Event::RailsChanged);
        }
        self.target.revision += 1;
        let mut frame = Vec::new();
        ReplyFrame::encode_card(&self.card().encode(), &mut frame);
        for link in self.target.lanes.keys().copied().collect::<Vec<_>>() {
            self.send(link, INITIATOR, Item::Bytes(frame.clone()));
        }
    }

    /// The target exits, or its host loses power, and a new incarnation takes the same ports.
    fn restart(&mut self, down_until: Time) {
        let old = self.target.incarnation;
        let exits = self.rng.bool();
        for link in self.target.lanes.keys().copied().filter(|_| exits).collect::<Vec<_>>() {
            self.close_inbound(link);
        }
        (0..self.memory.regions[old].len()).for_each(|region| self.memory.deregister(old, region));
        self.target = Target { incarnation: old + 1, down_until, ..Target::default() };
        self.checker.excuses.incarnation = old + 1;
        self.register_regions();
        self.schedule(down_until, Event::Meet);
    }

    pub fn register_regions(&mut self) {
        self.memory.regions.push(Vec::new());
        for rights in [Rights::ReadWrite, Rights::ReadWrite, Rights::Read] {
            self.memory.register(self.target.incarnation, rights);
        }
    }

    /// Waits out the faults that end by themselves, and mends every rail.
    pub fn heal(&mut self) {
        self.is_stormy = false;
        self.network.loss = 0.0;
        self.run_for(self.calm_from.saturating_sub(self.now) + Duration::from_micros(1));
        self.network.cut_until.iter_mut().for_each(|rails| rails.fill([Time::ZERO; 2]));
    }
}
