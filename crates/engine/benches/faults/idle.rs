//! What an engine spends on waiting.

use std::thread::{self, sleep};
use std::time::Instant;

use polyrail::{Card, RemoteRegion};
use polyrail_lab::{Lab, Layout, Usage};

use crate::support::*;

/// The share of one core, in percent, that a process spends over three seconds.
fn load(usage: impl Fn() -> Usage) -> f64 {
    let (before, start) = (usage(), Instant::now());
    sleep(millis(3000));
    100.0 * (usage().cpu - before.cpu).as_secs_f64() / start.elapsed().as_secs_f64()
}

pub fn waiters(lab: &mut Lab) {
    let (pair, _hosts) = Pair::on_new_hosts(lab, Layout::Plain, &[1], &[1]);
    let (local, far) = pair.buffers(Memory::Caller, 64 * KIB);
    let (peer, target) = (&pair.peer, &far.descriptor);
    let everyone = std::sync::Barrier::new(17);
    let busy = thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                let result = outcome(Direction::Write.start(peer, &local, target));
                everyone.wait();
                result.unwrap();
            });
        }
        let busy = load(Usage::of_this_process);
        everyone.wait();
        busy
    });
    far.assert_holds(1);
    println!(
        "16 waiters on a 1 Mbit/s link: {busy:.2}% of a core, then idle {:.2}% (target 5%)",
        load(Usage::of_this_process)
    );
}

pub fn hundred_peers(lab: &mut Lab) {
    const LEN: usize = 8 * MIB;
    lab.bare_host().enter();
    for (name, rail) in [("tcp", Rail::TCP), ("host", Rail::HOST)] {
        let hub = Remote::local(&rail.setup());
        let (lent, own) = (hub.buffer(Memory::Memfd, LEN, 1), hub.buffer(Memory::Caller, LEN, 1));
        let peers: Vec<_> = (0..100).map(|_| Remote::local(&rail.setup())).collect();
        for (round, peer) in (0..).zip(&peers) {
            let buffer = peer.buffer(if round % 2 == 0 { Memory::Memfd } else { Memory::Caller }, LEN, 2);
            let visit = |from: &Remote, local: &Far, card: &Card, far: &Far| {
                from.call((local.index, card.to_bytes(), far.to_bytes(), round), |site, (local, card, far, round)| {
                    let (peer, far) = (site.meet(&card), RemoteRegion::from_bytes(&far).unwrap());
                    Pair::round_trip(&peer, &site.buffers[local], &far, round);
                });
            };
            visit(&hub, &own, &peer.card, &buffer);
            visit(peer, &buffer, &hub.card, &lent);
        }
        sleep(millis(2000));
        let (load, usage) = (load(|| hub.usage()), hub.usage());
        // Peers' regions that are mapped here count as resident, though they take no memory of their own.
        let status = std::fs::read_to_string(format!("/proc/{}/status", hub.id())).unwrap();
        let shared = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
        let shared = shared.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB;
        let mib = |bytes: usize| bytes as f64 / MIB as f64;
        println!(
            "Idle with 100 {name} peers after traffic both ways: {load:.2}% of a core (target 1%), {:.1} MiB private \
             and {:.1} MiB shared beyond its own regions (target 64), {} threads, {} descriptors",
            mib(usage.memory as usize - shared - LEN),
            mib(shared - LEN),
            usage.threads,
            usage.descriptors,
        );
    }
}
