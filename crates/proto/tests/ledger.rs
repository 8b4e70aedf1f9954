//! What a target checks and remembers.

#[path = "common/seeded.rs"]
mod seeded;

use std::time::Duration;

use polyrail_proto::Time;
use polyrail_proto::target::{Ledger, MAX_UNSETTLED, Receipts, check_access};
use polyrail_proto::wire::{Reply, Rights, Status};
use proptest::prelude::*;

fn receipts(count: usize) -> Receipts {
    let mut receipts = Receipts::default();
    (0..count as u64).for_each(|id| receipts.begin(id).unwrap());
    receipts
}

fn remembers(ledger: &Ledger, initiator: u64, lane: u64) -> bool {
    ledger.fence(initiator, lane).0.status == Status::Ok
}

proptest! {
    #![proptest_config(seeded::seeded(2000))]

    #[test]
    fn an_access_must_lie_within_its_region(
        [size, offset, len] in prop::array::uniform3(prop_oneof![0..8u64, u64::MAX - 8..=u64::MAX, any::<u64>()]),
    ) {
        let fits = u128::from(offset) + u128::from(len) <= u128::from(size);
        let expected = if fits { Ok(()) } else { Err(Status::OutOfBounds) };
        prop_assert_eq!(check_access(size, Rights::ReadWrite, offset, len, Rights::Write), expected);
    }
}

#[test]
fn an_access_needs_every_right_that_it_uses() {
    use Rights::{None, Read, ReadWrite, Write};
    for (rights, allowed) in
        [(None, &[][..]), (Read, &[Read]), (Write, &[Write]), (ReadWrite, &[Read, Write, ReadWrite])]
    {
        for wanted in [Read, Write, ReadWrite] {
            let expected = if allowed.contains(&wanted) { Ok(()) } else { Err(Status::Denied) };
            assert_eq!(check_access(8, rights, 0, 8, wanted), expected, "{wanted:?} of {rights:?}");
        }
    }
}

#[test]
fn a_receipt_says_interrupted_until_finished_and_goes_when_settled() {
    let mut receipts = receipts(2);
    receipts.finish(1, Reply::ok(9));
    receipts.finish(2, Reply::ok(10));
    assert_eq!(receipts.get(0).map(|reply| (reply.status, reply.touched)), Some((Status::Interrupted, true)));
    assert_eq!([receipts.get(1), receipts.get(2)], [Some(Reply::ok(9)), None]);
    receipts.settle(1);
    assert_eq!([receipts.get(0), receipts.get(1)], [None, Some(Reply::ok(9))]);
}

#[test]
fn an_initiator_that_never_settles_is_refused() {
    let mut full = receipts(MAX_UNSETTLED);
    assert!(full.begin(MAX_UNSETTLED as u64).is_err());
    full.settle(1);
    assert!(full.begin(MAX_UNSETTLED as u64).is_ok());
}

#[test]
fn a_fence_can_be_repeated_and_sees_only_its_own_initiators_lanes() {
    let mut ledger = Ledger::default();
    ledger.close(Time::ZERO, 7, 1, receipts(3));
    for _ in 0..2 {
        assert_eq!(ledger.fence(7, 1), (Reply::ok(0), receipts(3).to_bytes()));
    }
    assert!(!remembers(&ledger, 8, 1) && !remembers(&ledger, 7, 2));
}

#[test]
fn the_ledger_forgets_what_is_old_or_too_much() {
    let mut ledger = Ledger::default();
    for (lane, minutes) in [(1, 0), (2, 9), (3, 11)] {
        ledger.close(Duration::from_secs(60 * minutes), 7, lane, receipts(1));
    }
    assert_eq!([1, 2, 3].map(|lane| remembers(&ledger, 7, lane)), [false, true, true]);

    for (each, lanes) in [(MAX_UNSETTLED, 300), (0, 70_000)] {
        let mut ledger = Ledger::default();
        (1..=lanes).for_each(|lane| ledger.close(Time::ZERO, 7, lane, receipts(each)));
        assert_eq!([1, lanes / 2, lanes].map(|lane| remembers(&ledger, 7, lane)), [false, true, true]);
    }
}
