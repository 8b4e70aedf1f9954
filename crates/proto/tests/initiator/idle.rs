//! Transfers that time out only when they make no progress.

use std::collections::VecDeque;
use std::time::Duration;

use polyrail_proto::initiator::{Cause, Order, Output, Submission, Work};
use polyrail_proto::wire::{Op, Reply};

use crate::rig::{Rig, range, write};

fn patient(submission: Submission) -> Submission {
    Submission { idle_timeout: Some(Duration::from_secs(1)), ..submission }
}

/// Answers one write every 600 ms, and pings at once, until no transfer is left.
fn answer_slowly(rig: &mut Rig) {
    let mut writes = VecDeque::new();
    while rig.initiator.active() > 0 {
        pass(rig, 600);
        for (lane, request) in rig.requests() {
            match request.op {
                Op::Write(_) => writes.push_back((lane, request.id)),
                _ => rig.reply(&[(lane, request.id)], Reply::ok(0)),
            }
        }
        rig.reply(writes.pop_front().as_slice(), Reply::ok(0));
    }
}

fn pass(rig: &mut Rig, millis: u64) {
    for _ in 0..millis / 4 {
        rig.tick(4);
    }
}

fn has_timed_out(rig: &Rig, name: &str) -> bool {
    matches!(rig.outcomes.get(name), Some(Err((Cause::TimedOut, _))))
}

#[test]
fn a_slow_transfer_outlasts_its_idle_timeout_and_so_does_one_that_waits_behind_it() {
    let mut rig = Rig::with_rails([1, 1]);
    rig.submit("first", patient(write(200 << 10, Order::Any)));
    rig.submit("second", patient(write(8, Order::After)));
    answer_slowly(&mut rig);
    assert!(rig.now > Duration::from_secs(3));
    assert_eq!(rig.outcomes["first"], Ok(Output::default()));
    assert_eq!(rig.outcomes["second"], Ok(Output::default()));
}

#[test]
fn the_idle_timeout_runs_from_the_last_reply() {
    let mut rig = Rig::with_rails([1, 1]);
    rig.submit("write", patient(write(200 << 10, Order::Any)));
    let sent = rig.sent();
    pass(&mut rig, 800);
    rig.reply(&sent[..1], Reply::ok(0));
    pass(&mut rig, 996);
    assert!(rig.outcomes.is_empty());
    pass(&mut rig, 220);
    assert!(has_timed_out(&rig, "write"));
}

#[test]
fn bytes_of_a_read_count_before_its_slice_is_whole() {
    let mut rig = Rig::with_rails([1, 1]);
    rig.submit("read", patient(Submission { work: Work::Read(range(60 << 10)), ..Submission::default() }));
    let sent = rig.sent();
    for _ in 0..10 {
        pass(&mut rig, 400);
        rig.initiator.heard(rig.now, sent[0].0);
    }
    rig.reply(&sent, Reply::ok(0));
    assert_eq!(rig.outcomes["read"], Ok(Output::default()));
}

#[test]
fn later_transfers_on_other_lanes_do_not_keep_a_stuck_one_alive() {
    let mut rig = Rig::with_rails([1, 2]);
    rig.submit("stuck", patient(write(8, Order::Any)));
    let (stuck_lane, _) = rig.sent()[0];
    for round in 0..65 {
        rig.submit(round.to_string().leak(), write(8, Order::Any));
        let mut sent = rig.sent();
        sent.retain(|(lane, _)| *lane != stuck_lane);
        rig.reply(&sent, Reply::ok(0));
        pass(&mut rig, 20);
    }
    assert!(rig.outcomes.values().filter(|outcome| outcome.is_ok()).count() > 50);
    assert!(has_timed_out(&rig, "stuck"));
}
