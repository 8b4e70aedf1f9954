//! A deterministic simulator. It drives the real directory and ledgers through a model of the network, the holders'
//! memory and the clients, and checks each answer against promises 8 and 9. A seed decides a whole run.
//!
//! `SIMULATOR_SEEDS=N` tries more seeds, and `SIMULATOR_SEED=N` replays one with a trace.

mod checker;
mod client;
mod ending;
mod faults;
mod holder;
mod losses;
mod master;
mod network;
mod transfer;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use checker::Violation;
use world::{Sabotage, World};

const SEEDS: u64 = 400;

/// What the seeds must come across between them, or passing would mean little.
const HARD_CASES: [&str; 16] = [
    "a connection that lost messages",
    "a deposed master that a holder reached",
    "a drain that left objects behind",
    "a drain that moved pieces",
    "a fetch that failed",
    "a hit during a recovery",
    "a holder that learnt of its expulsion",
    "a late write stopped by a fence",
    "a miss after all holders were lost",
    "a miss after an eviction",
    "a put that lost a race",
    "a read stopped by a stamp",
    "a value in pieces",
    "a value that outlived its master",
    "a value that was never acknowledged",
    "a write of unknown outcome",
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
        "seed {seed} {what}\nreplay it: SIMULATOR_SEED={seed} cargo test -p polyrail-store --test simulator promises"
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
    println!("seeds that came across each case: {seen:#?}");
    if let Some(first) = failures.first() {
        fail(*first, &format!("is the first of {} that broke a promise", failures.len()));
    }
    for case in HARD_CASES.iter().filter(|_| replay.is_none()) {
        assert!(seen.get(case).is_some_and(|seeds| *seeds >= 5), "too few seeds came across {case}");
    }
}

#[test]
fn a_seed_decides_the_whole_run() {
    for seed in 0..5 {
        let [first, second] = [(); 2].map(|()| {
            let world = simulate(seed, None, false);
            let memory: Vec<_> = world.holders.into_iter().map(|holder| holder.memory.stamps).collect();
            (world.now, world.scheduled, world.random.get_seed(), memory)
        });
        assert_eq!(first, second, "seed {seed}");
    }
}

/// Asserts that without a safeguard, some seed breaks `promise` in a way that says `symptom`.
fn assert_caught(sabotage: Sabotage, promise: u8, symptom: &str) {
    let caught = (0..5 * SEEDS).find_map(|seed| {
        let violation = simulate(seed, Some(sabotage), false).checker.violation?;
        (violation.promise == promise && violation.what.contains(symptom)).then_some((seed, violation))
    });
    let (seed, violation) = caught.unwrap_or_else(|| panic!("no seed noticed {sabotage:?}"));
    println!("{sabotage:?}: seed {seed}: {}", violation.what);
    assert_eq!(simulate(seed, None, false).checker.violation, None, "seed {seed} fails with the safeguard too");
}

#[test]
fn without_stamps_a_slow_reader_gets_reused_memory() {
    assert_caught(Sabotage::StampsUnchecked, 8, "bytes that nobody put");
}

#[test]
fn without_the_fence_a_late_write_lands_on_another_object() {
    assert_caught(Sabotage::WindowsStayOpen, 8, "bytes that nobody put");
}

#[test]
fn without_word_of_an_unknown_outcome_a_late_write_lands_on_another_object() {
    assert_caught(Sabotage::UnknownTakenForQuiet, 8, "bytes that nobody put");
}

#[test]
fn without_its_lease_a_deposed_master_serves_what_was_replaced() {
    assert_caught(Sabotage::DeposedMasterAnswers, 8, "removed or replaced");
}

#[test]
fn without_a_durable_expulsion_a_removed_object_returns() {
    assert_caught(Sabotage::ExpulsionsForgotten, 8, "removed or replaced");
}

#[test]
fn without_waiting_for_holders_an_acknowledged_put_dies_with_the_master() {
    assert_caught(Sabotage::AppliedTakenForGranted, 9, "is missing");
}
