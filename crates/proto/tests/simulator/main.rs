//! A deterministic simulator. It drives the real initiator, frames, handshake, receipts and ledger through a model of
//! the network and of both sides' memory, and checks promises 1 to 7 at every step. A seed decides a whole run.
//!
//! `SIMULATOR_SEEDS=N` tries more seeds, and `SIMULATOR_SEED=N` replays one with a trace.

mod checker;
mod engine;
#[path = "../common/fabric.rs"]
mod fabric;
mod faults;
mod memory;
mod network;
mod outcomes;
mod steady;
mod target;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use checker::Violation;
use world::{Sabotage, World};

const SEEDS: u64 = 3000;

/// What the seeds must come across between them, or passing would mean little.
const HARD_CASES: [&str; 20] = [
    "a change that landed after ending as unknown",
    "a deadline that passed",
    "a failed pull",
    "a failure passed on by order",
    "a failure that left the target partly written",
    "a failure that left the target unknown",
    "a failure that left the target untouched",
    "a lane that failed",
    "a lost fence",
    "a read failed by its confirmation",
    "a receipt that was forgotten",
    "a refusal",
    "a region deregistered in mid-write",
    "a route that mended",
    "a source's later contents at the target",
    "a transfer that was stopped",
    "a write delivered after its lane failed",
    "a write interrupted part way",
    "an unreachable peer",
    "more messages than a lane may hold",
];

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

fn simulate(seed: u64, sabotage: Option<Sabotage>, is_traced: bool) -> World {
    let mut world = World::new(seed, sabotage, is_traced);
    if catch_unwind(AssertUnwindSafe(|| world.run())).is_err() {
        fail(seed, "panicked");
    }
    world
}

fn fail(seed: u64, what: &str) -> ! {
    panic!(
        "seed {seed} {what}\nreplay it: SIMULATOR_SEED={seed} cargo test -p polyrail-proto --test simulator promises"
    )
}

#[test]
fn the_promises_hold() {
    let replay = setting("SIMULATOR_SEED");
    let seeds = replay.map_or(0..setting("SIMULATOR_SEEDS").unwrap_or(0).max(SEEDS), |seed| seed..seed + 1);
    let (mut seen, mut failures) = (BTreeMap::new(), Vec::new());
    for seed in seeds {
        let checker = simulate(seed, None, replay.is_some()).checker;
        if let Some(Violation { promise, what }) = checker.violation {
            println!("seed {seed} broke promise {promise}: {what}");
            failures.push(seed);
        }
        checker.seen.into_iter().for_each(|case| *seen.entry(case).or_insert(0) += 1);
    }
    if let Some(first) = failures.first() {
        fail(*first, &format!("is the first of {} that broke a promise", failures.len()));
    }
    println!("seeds that came across each case: {seen:#?}");
    for case in HARD_CASES.iter().filter(|_| replay.is_none()) {
        assert!(seen.get(case).is_some_and(|seeds| *seeds >= 5), "too few seeds came across {case}");
    }
}

#[test]
fn a_seed_decides_the_whole_run() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| {
            let world = simulate(seed, None, false);
            let ends: Vec<_> = world.checker.records.into_iter().map(|record| record.end).collect();
            (world.now, world.scheduled, ends)
        });
        assert_eq!(first, second, "seed {seed}");
    }
}

/// Asserts that without a safeguard, some seed breaks `promise` in a way that says `symptom`.
fn assert_caught(sabotage: Sabotage, promise: u8, symptom: &str) {
    let caught = (0..SEEDS).find_map(|seed| {
        let violation = simulate(seed, Some(sabotage), false).checker.violation?;
        (violation.promise == promise && violation.what.contains(symptom)).then_some((seed, violation))
    });
    let (seed, violation) = caught.unwrap_or_else(|| panic!("no seed noticed {sabotage:?}"));
    println!("{sabotage:?}: seed {seed}: {}", violation.what);
    assert_eq!(simulate(seed, None, false).checker.violation, None, "seed {seed} fails with the safeguard too");
}

#[test]
fn without_the_fence_a_stalled_write_lands_after_its_retry_succeeded() {
    assert_caught(Sabotage::FenceLeavesLaneOpen, 1, "changed the target after it had succeeded");
}

#[test]
fn without_the_fence_an_abandoned_write_lands_on_a_later_one() {
    assert_caught(Sabotage::FenceLeavesLaneOpen, 1, "after it had ended and been followed");
}

#[test]
fn without_confirmation_a_read_succeeds_with_later_contents() {
    assert_caught(Sabotage::ReadsUnconfirmed, 3, "saw a region's later contents");
}

#[test]
fn without_receipts_atomics_and_notifications_happen_twice() {
    assert_caught(Sabotage::NoReceipts, 4, "applied twice");
    assert_caught(Sabotage::NoReceipts, 4, "came twice");
}

#[test]
fn without_skipping_a_notification_follows_a_write_that_failed() {
    assert_caught(Sabotage::ChainIgnored, 4, "came without its data");
}

#[test]
fn without_a_copy_a_chained_notification_announces_later_contents() {
    assert_caught(Sabotage::ChainedWritesUncopied, 4, "came without its data");
}

#[test]
fn without_a_local_drain_a_read_lands_after_it_has_ended() {
    assert_caught(Sabotage::ClosedLaneStillLands, 2, "was written after it had ended");
}

#[test]
fn without_the_check_of_incarnations_a_stale_write_lands() {
    assert_caught(Sabotage::AnyIncarnation, 5, "of a later incarnation");
}
