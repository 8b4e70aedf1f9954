//! The planner, run on a model of links and receivers. Times are the model's, and no test reads a clock.
//!
//! `SIMULATOR_SEEDS=N` tries more seeds.

mod world;

use polyrail_weights::internal::Reach;
use world::{Outcome, RATE, Receiver, run};

/// 256 MiB, and the seconds that one receiver needs for it.
const CHUNKS: u64 = 1024;
const ONE: f64 = CHUNKS as f64 / RATE;

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("SIMULATOR_SEEDS").map_or(usual, |text| text.parse().unwrap())
}

/// They start within a tenth of a second, in order.
fn fleet(count: usize) -> Vec<Receiver> {
    (0..count).map(|host| Receiver { starts_at: 0.1 * host as f64 / count as f64, ..Receiver::on(host) }).collect()
}

fn sixteen(seed: u64, change: impl FnOnce(&mut [Receiver])) -> Outcome {
    let mut receivers = fleet(16);
    change(&mut receivers);
    run(seed, &receivers, CHUNKS, RATE, 40.0 * ONE)
}

fn usual_time(seed: u64) -> f64 {
    sixteen(seed, |_| {}).last(|_| true)
}

#[test]
fn sixteen_take_the_time_of_one_and_the_source_sends_one_copy() {
    for seed in seeds(16) {
        let outcome = sixteen(seed, |_| {});
        assert!(outcome.last(|_| true) < 1.08 * ONE && outcome.source_sent < 1.05, "seed {seed}: {outcome:?}");
    }
}

#[test]
fn a_slow_receiver_costs_the_others_little_wherever_it_starts() {
    for (down, up, loss) in [(0.5, 0.5, 0.05), (0.5, 1.0, 0.05), (0.1, 0.1, 0.1), (1.0, 0.5, 0.08), (0.8, 0.8, 0.12)] {
        for seed in seeds(16) {
            let slow = seed as usize % 16;
            let outcome = sixteen(seed, |all| (all[slow].down, all[slow].up) = (down * RATE, up * RATE));
            let others = outcome.last(|index| index != slow) / usual_time(seed);
            assert!(others < 1.0 + loss, "seed {seed}, {down} down and {up} up: {others}");
            assert!(outcome.last(|index| index == slow) < 1.2 * ONE / down, "seed {seed}: {outcome:?}");
        }
    }
}

#[test]
fn a_receiver_that_stalls_for_a_moment_does_not_then_wait_for_a_slow_one() {
    for seed in seeds(32) {
        let (slow, stalled) = (seed as usize % 16, (seed as usize + 5) % 16);
        let outcome = sixteen(seed, |all| {
            (all[slow].down, all[slow].up) = (0.5 * RATE, 0.5 * RATE);
            all[stalled].stalls_at = 1.0 + (seed % 32) as f64 / 8.0;
        });
        let cost = outcome.last(|index| index != slow) - usual_time(seed);
        assert!(cost < 2.0, "seed {seed}: {cost} s");
    }
}

#[test]
fn the_fastest_go_first() {
    for seed in seeds(8) {
        let (mut receivers, random) = (fleet(12), &mut fastrand::Rng::with_seed(seed));
        let mut rates = [4.0, 2.0, 1.0].repeat(4);
        random.shuffle(&mut rates);
        receivers.iter_mut().zip(&rates).for_each(|(it, rate)| (it.down, it.up) = (rate * RATE, rate * RATE));
        let outcome = run(seed, &receivers, 32 * CHUNKS, 4.0 * RATE, 1000.0);
        for rate in [4.0, 2.0, 1.0] {
            let time = outcome.last(|index| rates[index] == rate) / (32.0 * ONE / rate);
            assert!(time < 1.2, "seed {seed}: those of rate {rate} took {time} times their own time, among {rates:?}");
        }
    }
}

#[test]
fn a_relay_that_dies_or_hangs_costs_under_a_second() {
    for seed in seeds(32) {
        let lost = seed as usize % 16;
        let outcome =
            sixteen(seed, |all| *if seed < 16 { &mut all[lost].dies_at } else { &mut all[lost].hangs_at } = ONE / 2.0);
        let cost = outcome.last(|index| index != lost) - usual_time(seed);
        assert!(cost < 1.0, "seed {seed}: {cost} s");
    }
}

#[test]
fn bytes_enter_a_host_once() {
    for seed in seeds(8) {
        let receivers: Vec<_> = fleet(32).into_iter().map(|it| Receiver { host: it.host % 4, ..it }).collect();
        let outcome = run(seed, &receivers, CHUNKS, RATE, 10.0 * ONE);
        assert!(outcome.last(|_| true) < 1.08 * ONE && outcome.entered_hosts < 4.1, "seed {seed}: {outcome:?}");
    }
}

#[test]
fn late_and_resumed_receivers_slow_nobody() {
    for seed in seeds(8) {
        let outcome = sixteen(seed, |all| {
            all[3].starts_at = ONE / 2.0;
            all[5].starts_at = 0.9 * ONE;
            all[9].resumes_at = 0.8 * CHUNKS as f64;
        });
        assert!(outcome.last(|index| index != 3 && index != 5) < 1.12 * ONE, "seed {seed}: {outcome:?}");
        assert!(outcome.last(|index| index == 3) < 1.6 * ONE && outcome.last(|_| true) < 2.05 * ONE, "{outcome:?}");
        assert!(outcome.last(|index| index == 9) < 0.4 * ONE, "seed {seed}: {outcome:?}");
    }
}

#[test]
fn a_receiver_that_cannot_be_reached_goes_last_and_gets_everything() {
    for seed in seeds(32) {
        let hidden = seed as usize % 16;
        let outcome = sixteen(seed, |all| match seed < 16 {
            true => all[hidden].is_firewalled = true,
            false => all[hidden].reach = Reach::Nobody,
        });
        assert!(outcome.last(|_| true) < usual_time(seed) + 1.2, "seed {seed}: {outcome:?}");
    }
}

#[test]
fn where_nobody_can_relay_the_source_stays_busy() {
    let changes: [fn(&mut Receiver); 3] =
        [|it| it.is_firewalled = true, |it| it.is_confined = true, |it| it.reach = Reach::OwnHost];
    for (change, seed) in changes.into_iter().zip(0..) {
        let outcome = sixteen(seed, |all| all.iter_mut().for_each(change));
        assert!(outcome.last(|_| true) < 16.5 * ONE, "seed {seed}: {outcome:?}");
    }
}

fn troubled(random: &mut fastrand::Rng, receiver: Receiver, chunks: u64) -> Receiver {
    let (time, rate) = (random.f64() * chunks as f64 / RATE, RATE * (0.3 + 2.0 * random.f64()));
    match random.u8(..10) {
        0 => Receiver { down: rate, up: rate, ..receiver },
        1 => Receiver { up: rate, ..receiver },
        2 => Receiver { is_firewalled: true, ..receiver },
        3 => Receiver { is_confined: true, ..receiver },
        4 => Receiver { reach: random.choice([Reach::Nobody, Reach::OwnHost]).unwrap(), ..receiver },
        5 => Receiver { starts_at: time, ..receiver },
        6 => Receiver { resumes_at: (time * RATE).floor(), ..receiver },
        7 => Receiver { dies_at: time, ..receiver },
        8 => Receiver { hangs_at: time, ..receiver },
        _ => Receiver { host: receiver.host / 2, ..receiver },
    }
}

#[test]
fn under_any_mixture_of_troubles_all_finish_no_later_than_without_relays() {
    for seed in seeds(150) {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (count, chunks, share) = (random.usize(1..24), random.choice([1, 20, 500]).unwrap(), random.f64());
        let change = |it| if random.f64() < share { troubled(random, it, chunks) } else { it };
        let receivers: Vec<_> = fleet(count).into_iter().map(change).collect();
        // One that hangs holds up its child for a few windows.
        let hanging = receivers.iter().filter(|it| it.hangs_at.is_finite()).count() as f64;
        let limit = (count as f64 + 4.0) * chunks as f64 / RATE + 5.0 + 5.0 * hanging;
        let outcome = run(seed, &receivers, chunks, RATE, limit);
        let late = (0..count).find(|&index| receivers[index].should_finish() && outcome.times[index].is_none());
        assert_eq!(late, None, "seed {seed}, {chunks} chunks: {:?}", late.map(|index| &receivers[index]));
    }
}

#[test]
fn a_thousand_receivers_take_little_longer_than_one() {
    // 4 GiB. A hop delays the rest of the chain by a chunk and a tick, which is 20 s in all.
    let (chunks, one) = (16 * CHUNKS, 16.0 * ONE);
    for seed in seeds(1) {
        let (mut receivers, random) = (fleet(1000), &mut fastrand::Rng::with_seed(seed));
        let mut pick = || random.usize(..1000);
        for _ in 0..4 {
            let slow = pick();
            (receivers[slow].down, receivers[slow].up) = (0.5 * RATE, 0.5 * RATE);
            receivers[pick()].dies_at = pick() as f64 * one / 1000.0;
        }
        receivers[pick()].is_firewalled = true;
        let outcome = run(seed, &receivers, chunks, RATE, 1.2 * one);
        let is_usual = |it: &Receiver| it.down == RATE && !it.is_firewalled && it.should_finish();
        let usual = outcome.last(|index| is_usual(&receivers[index])) / one;
        println!("the usual receivers took {usual:.3} times one, and the source sent {:.3}", outcome.source_sent);
        assert!(usual < 1.2 && outcome.source_sent < 1.2, "seed {seed}");
    }
}
