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
        let (exported, own) = (hub.buffer(Memory::Memfd, LEN, 1), hub.buffer(Memory::Caller, LEN, 1));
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
            visit(peer, &buffer, &hub.card, &exported);
        }
        // For some seconds after traffic an engine still watches its lanes.
        let [at_first, _, settled] = [(); 3].map(|()| load(|| hub.usage()));
        let (usage, borrowed) = (hub.usage(), mapped_from_peers(hub.id()));
        println!(
            "100 {name} peers after traffic both ways, on {} threads and {} descriptors",
            usage.threads, usage.descriptors
        );
        println!("  processor: {at_first:.2}% of a core in the first 3 s, {settled:.2}% after 6 s (target 1%)");
        println!(
            "  memory: {:.1} MiB beyond its regions (target 64), and views of {} MiB of its peers' regions",
            (usage.memory as usize - borrowed - 2 * LEN) as f64 / MIB as f64,
            borrowed / MIB,
        );
    }
}

/// Bytes of read-only shared mappings. They count as resident here, but are the peers' registered memory.
fn mapped_from_peers(process: u32) -> usize {
    let (mut total, mut is_view) = (0, false);
    for line in std::fs::read_to_string(format!("/proc/{process}/smaps")).unwrap().lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", kib, _] if is_view => total += kib.parse::<usize>().unwrap() * KIB,
            [range, access, ..] if range.contains('-') => is_view = access == "r--s",
            _ => {}
        }
    }
    total
}
