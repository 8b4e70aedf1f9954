//! Files and GPUs that stop answering, at either end.

use polyrail_proto::initiator::{Cause, Effect, Order, Output, Submission, Work};
use polyrail_proto::wire::{Reply, Status};

use crate::rig::{Rig, range, write};

#[test]
fn a_stalled_write_pauses_alone_and_is_sent_again() {
    let mut rig = Rig::with_rails([1, 1]);
    rig.submit("stalled", write(8, Order::Any));
    let first = rig.sent();
    rig.reply(&first, Reply::refusal(Status::Stalled, 0));
    rig.submit("other", write(8, Order::Any));
    rig.tick(50);
    let other = rig.sent();
    rig.reply(&other, Reply::ok(0));
    assert_eq!(Vec::from_iter(rig.outcomes.keys()), [&"other"]);
    rig.tick(50);
    let second = rig.sent();
    rig.reply(&second, Reply::ok(0));
    assert_eq!(rig.outcomes["stalled"], Ok(Output::default()));
}

#[test]
fn a_write_that_its_device_may_yet_finish_fails_as_unknown() {
    for (touched, effect) in [(false, Effect::Untouched), (true, Effect::Unknown)] {
        let mut rig = Rig::with_rails([1, 1]);
        let id = rig.submit("write", write(8, Order::Any));
        let sent = rig.sent();
        rig.reply(&sent, Reply { touched, ..Reply::refusal(Status::Stalled, 0) });
        rig.initiator.cancel(rig.now, id, Cause::Cancelled);
        rig.settle();
        assert_eq!(rig.outcomes["write"], Err((Cause::Cancelled, effect)));
    }
}

#[test]
fn a_read_that_a_local_device_is_still_storing_ends_only_when_released() {
    let mut rig = Rig::with_rails([1, 1]);
    rig.submit("read", Submission { work: Work::Read(range(8)), ..write(0, Order::Any) });
    let sent = rig.sent();
    let id = rig.initiator.hold(sent[0].0, sent[0].1);
    rig.reply(&sent, Reply::refusal(Status::Stalled, 0));
    rig.initiator.cancel(rig.now, id, Cause::Cancelled);
    for _ in 0..10 {
        rig.tick(100);
    }
    assert!(rig.outcomes.is_empty());
    rig.initiator.release(rig.now, id);
    rig.settle();
    assert_eq!(rig.outcomes["read"], Err((Cause::Cancelled, Effect::Untouched)));
}

#[test]
fn a_stalled_transfer_tries_one_slice_until_that_succeeds() {
    let mut rig = Rig::with_rails([1, 1]);
    rig.submit("write", write(1 << 20, Order::Any));
    let window = rig.sent();
    assert!(window.len() > 1);
    rig.reply(&window, Reply::refusal(Status::Stalled, 0));
    rig.tick(100);
    let probe = rig.sent();
    assert_eq!(probe.len(), 1);
    rig.reply(&probe, Reply::ok(0));
    assert!(rig.sent().len() > 1);
}
