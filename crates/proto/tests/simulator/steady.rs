//! One fault at a time under steady load, on four equal rails, to see what it costs in simulated time.

use std::time::Duration;

use polyrail_proto::Time;

use crate::fabric::{Fabric, Wiring};
use crate::world::{INITIATOR, TARGET, World};

const RAILS: usize = 4;

fn under_load(seed: u64) -> World {
    let mut world = World::new(seed, None, false);
    let wiring = world.pick(&[Wiring::OneSubnet, Wiring::SubnetPerRail]);
    world.fabric = Fabric::new(wiring, [&[1000; RAILS]; 2], &mut world.rng);
    world.withdrawn = [(); 2].map(|()| vec![false; RAILS]);
    world.network.cut_until = [(); 2].map(|()| vec![[Time::ZERO; 2]; RAILS]);
    (world.network.latency, world.network.loss) = (Duration::from_micros(50), 0.0);
    (world.is_stormy, world.is_sluggish) = (false, false);
    world.register_regions();
    world.meet();
    longest_transfer(&mut world, Duration::from_millis(30));
    world
}

/// Runs one large transfer after another for at least `span`.
fn longest_transfer(world: &mut World, span: Duration) -> Duration {
    let (end, mut longest) = (world.now + span, Duration::ZERO);
    while world.now < end {
        let start = world.now;
        world.bulk();
        world.finish_transfers();
        assert_eq!(world.checker.violation, None);
        longest = longest.max(world.now - start);
    }
    longest
}

#[test]
fn a_cut_rail_stalls_no_transfer_for_100_ms() {
    for seed in 0..60 {
        let mut world = under_load(seed);
        let (side, rail) = (world.rng.usize(..2), seed as usize % RAILS);
        for &to in [&[INITIATOR, TARGET][..], &[INITIATOR], &[TARGET]][seed as usize % 3] {
            world.network.cut_until[side][rail][to] = Time::MAX;
        }
        let longest = longest_transfer(&mut world, Duration::from_millis(250));
        assert!(world.checker.seen.contains("a lane that failed"), "seed {seed}");
        assert!(longest < Duration::from_millis(100), "seed {seed}: {longest:?}");
    }
}

#[test]
fn a_paused_engine_costs_no_lane() {
    for seed in 0..60 {
        let mut world = under_load(seed);
        let dials = world.network.connections.len();
        world.bulk();
        let lead = world.millis(0..1);
        world.run_for(lead);
        let pause = Duration::from_millis(world.pick(&[30, 300, 3000, 20_000]));
        world.paused_until[seed as usize % 2] = world.now + pause;
        longest_transfer(&mut world, pause + Duration::from_millis(50));
        assert_eq!(world.network.connections.len(), dials, "seed {seed}, paused for {pause:?}");
    }
}
