//! Rails near the memory are preferred, and the others still add to the rate.

use std::collections::BTreeSet;

use polyrail_proto::initiator::{Order, Submission};
use polyrail_proto::wire::{Place, Reply};

use crate::fabric::{Fabric, Wiring, ends};
use crate::rig::{Rig, write};

fn on_node(node: usize) -> Place {
    Place { node: Some(node as u32), ..Place::default() }
}

/// Four rails on each side: two on each node, each behind its own switch. Every pair has a lane.
fn rig() -> Rig {
    let mut fabric = Fabric::new(Wiring::OneSubnet, [&[1000; 4], &[1000; 4]], &mut fastrand::Rng::with_seed(0));
    for (index, rail) in fabric.rails.iter_mut().flat_map(|side| side.iter_mut().enumerate()) {
        rail.place = Place { switch: Some(index as u64), ..on_node(index / 2) };
    }
    let mut rig = Rig::on(&fabric);
    rig.initiator.widen(rig.now);
    rig.settle();
    rig
}

/// The pairs of rails that a write first goes out on.
fn pairs_taken(rig: &mut Rig, bytes: u64, places: [Place; 2]) -> BTreeSet<[usize; 2]> {
    rig.submit("write", Submission { places, ..write(bytes, Order::Any) });
    rig.sent().iter().map(|(lane, _)| ends(&rig.lanes[lane])).collect()
}

#[test]
fn a_short_transfer_takes_rails_on_the_nodes_of_both_its_regions() {
    for nodes in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        for bytes in [8, 96 << 10] {
            let taken = pairs_taken(&mut rig(), bytes, nodes.map(on_node));
            assert!(!taken.is_empty() && taken.iter().all(|pair| pair.map(|rail| rail / 2) == nodes), "{taken:?}");
        }
    }
}

#[test]
fn a_rail_on_a_gpus_own_switch_comes_before_its_neighbour() {
    let gpus = [3, 1].map(|rail| Place { switch: Some(rail as u64), ..on_node(rail / 2) });
    assert_eq!(pairs_taken(&mut rig(), 8, gpus), [[3, 1]].into());
}

#[test]
fn a_long_transfer_still_fills_the_far_rails() {
    assert_eq!(pairs_taken(&mut rig(), 1 << 30, [on_node(0); 2]).len(), 16);
}

#[test]
fn far_rails_serve_when_the_near_ones_are_gone() {
    let mut fabric = Fabric::new(Wiring::OneSubnet, [&[1000], &[1000]], &mut fastrand::Rng::with_seed(0));
    fabric.rails.iter_mut().flatten().for_each(|rail| rail.place = on_node(1));
    let mut rig = Rig::on(&fabric);
    rig.submit("write", Submission { places: [on_node(0); 2], ..write(8, Order::Any) });
    let sent = rig.sent();
    rig.reply(&sent, Reply::ok(0));
    assert!(rig.outcomes["write"].is_ok());
}
