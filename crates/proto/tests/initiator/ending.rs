//! Shutting down, and giving up on a peer.

use polyrail_proto::initiator::{Cause, Effect, Order};

use crate::rig::{Rig, write};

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
