//! Shutting down, failing a read, and giving up on a peer.

use std::collections::VecDeque;
use std::time::Duration;

use polyrail_proto::initiator::{Cause, Effect, Order, Output, Submission, Work};
use polyrail_proto::pairing::{Failure, FailureKind};
use polyrail_proto::wire::{Op, Reply, Status};

use crate::rig::{Answer, Rig, range, write};

#[test]
fn nothing_is_dialled_while_the_last_lanes_close() {
    let mut rig = Rig::with_rails([1, 2]);
    rig.submit("write", write(200 << 10, Order::Any));
    rig.sent();
    (rig.closing, rig.dials) = (Some(Vec::new()), Vec::new());
    rig.initiator.shut_down(rig.now);
    rig.settle();
    for (lane, failure) in rig.closing.take().unwrap() {
        assert!(rig.outcomes.is_empty(), "it ended while a lane could still read its memory");
        rig.close(lane, failure);
        rig.settle();
    }
    assert_eq!(rig.dials, []);
    assert_eq!(rig.outcomes["write"], Err((Cause::Closed, Effect::Unknown)));
}

/// Two remote rails, of which the second has lost its lane and now refuses dials.
fn with_a_refusing_rail() -> Rig {
    let mut rig = Rig::with_rails([1, 2]);
    rig.answer = Box::new(|route| if route.remote == "0" { Answer::Welcome } else { Answer::Refusal });
    reset(&mut rig, "1");
    rig.tick(20);
    rig
}

fn reset(rig: &mut Rig, rail: &str) {
    let (&lane, _) = rig.lanes.iter().find(|(_, route)| route.remote == rail).unwrap();
    rig.close(lane, Failure::new(FailureKind::Lost, "reset"));
    rig.settle();
}

#[test]
fn a_refusal_on_one_rail_waits_for_the_others_redial() {
    let mut rig = with_a_refusing_rail();
    rig.submit("write", write(8, Order::Any));
    reset(&mut rig, "0");
    rig.tick(20);
    let sent = rig.sent();
    rig.reply(&sent, Reply::ok(0));
    assert_eq!(rig.outcomes["write"], Ok(Output::default()));
}

#[test]
fn a_peer_that_has_exited_fails_transfers_long_before_their_deadline() {
    for (answer, within) in [(Answer::Refusal, 20), (Answer::Silence, 120)] {
        let mut rig = with_a_refusing_rail();
        rig.answer = Box::new(move |route| if route.remote == "0" { answer } else { Answer::Refusal });
        rig.submit("write", write(8, Order::Any));
        reset(&mut rig, "0");
        (0..within / 4).for_each(|_| rig.tick(4));
        assert!(matches!(rig.outcomes["write"], Err((Cause::Unreachable(_), Effect::Untouched))));
    }
}

#[test]
fn a_later_initiator_writes_only_after_the_fence_that_an_earlier_one_owed() {
    let mut earlier = Rig::with_rails([1, 1]);
    earlier.submit("abandoned", write(8, Order::Any));
    let (lane, _) = earlier.sent()[0];
    earlier.initiator.shut_down(earlier.now);
    earlier.settle();
    assert_eq!(earlier.initiator.owed_fences(), [lane]);

    let mut later = Rig::with_rails([1, 1]);
    later.initiator.inherit(vec![lane + 100]);
    later.submit("write", write(8, Order::Any));
    let fence = later.sent();
    assert_eq!(fence.len(), 1, "the write went out beside the fence");
    later.reply(&fence, Reply::ok(0));
    assert!(later.outcomes.is_empty());
    let sent = later.sent();
    later.reply(&sent, Reply::ok(0));
    assert_eq!(later.outcomes["write"], Ok(Output::default()));
}

#[test]
fn a_long_read_that_fails_zeroes_what_landed_since_its_last_confirmation_and_no_more() {
    let mut rig = Rig::with_rails([1, 1]);
    rig.submit("read", Submission { work: Work::Read(range(1 << 30)), ..write(0, Order::Any) });
    let (mut landed, mut confirmed) = (0, 0);
    // Each request, with how much had landed when it was sent.
    let mut waiting = VecDeque::new();
    while rig.outcomes.is_empty() {
        waiting.extend(rig.requests().into_iter().map(|(lane, request)| (lane, request, landed)));
        let (lane, request, landed_before) = waiting.pop_front().unwrap();
        let reply = match request.op {
            Op::Read(slice) => {
                landed += slice.bytes();
                rig.now += Duration::from_nanos(slice.bytes());
                Reply { unconfirmed: true, ..Reply::ok(0) }
            }
            _ if landed > 200 << 20 => Reply::refusal(Status::Stale, 1),
            _ => {
                confirmed = landed_before;
                Reply::ok(0)
            }
        };
        rig.reply(&[(lane, request.id)], reply);
    }
    assert_eq!(rig.outcomes["read"], Err((Cause::Refused(Status::Stale, 1), Effect::Untouched)));
    assert!(rig.zeroed < 100 << 20);
    assert_eq!(rig.zeroed, landed - confirmed);
}
