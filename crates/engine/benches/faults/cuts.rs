//! How long a cut stalls a transfer, and how soon a mended rail carries traffic.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use polyrail_lab::{Cut, Lab, Layout, eventually};

use crate::support::*;

const LEN: usize = 4 * MIB;

/// Cuts each rail of each side once, under verified writes and reads.
pub fn measure(lab: &mut Lab, cut: Cut) {
    let (pair, hosts) = Pair::on_new_hosts(lab, Layout::Routed, &[1000; 4], &[1000; 4]);
    let (local, far) = pair.buffers(Memory::Caller, LEN);
    let (peer, far, times) = (&pair.peer, &far.descriptor, Mutex::new(Vec::new()));
    let work = |round: u64| {
        for (direction, seed) in [(Direction::Write, 2 * round), (Direction::Read, 2 * round + 1)] {
            local.fill(seed);
            let start = Instant::now();
            done(direction.start(peer, &local, far));
            times.lock().unwrap().push(start.elapsed());
        }
        local.assert_holds(2 * round);
    };
    let times_during = |action: &dyn Fn(), span| {
        times.lock().unwrap().clear();
        action();
        sleep(millis(span));
        // The transfer that is under way may be the stalled one.
        let seen = times.lock().unwrap().len();
        eventually("a transfer ends", || times.lock().unwrap().len() > seen);
        times.lock().unwrap().clone()
    };
    repeat_during(work, || {
        sleep(millis(500));
        let usual = quantile(&times_during(&|| (), 500), 0.5);
        let (mut stalls, mut rejoins) = (Vec::new(), Vec::new());
        for (turn, (host, rail)) in hosts.iter().flat_map(|host| (0..4).map(move |rail| (host, rail))).enumerate() {
            // Outages of different lengths meet the redialling at different phases.
            let outage = times_during(&|| host.cut(rail, cut), 600 + 400 * turn as u64);
            stalls.push(quantile(&outage, 1.0).saturating_sub(usual));
            let (before, start) = (host.wire_bytes(), Instant::now());
            host.mend(rail);
            eventually("the rail rejoins", || {
                sleep(millis(20));
                host.wire_bytes_since(&before)[rail] > MIB as u64
            });
            rejoins.push(start.elapsed());
            sleep(millis(300));
        }
        let spread = |samples: &[Duration]| {
            format!(
                "median {} ms, longest {} ms",
                quantile(samples, 0.5).as_millis(),
                quantile(samples, 1.0).as_millis()
            )
        };
        println!("{cut:?} cut, 4x1000 Mbit/s, each of 8 rails once; a 4 MiB transfer usually takes {usual:.1?}");
        println!("  stall beyond that: {} (target 100 ms)", spread(&stalls));
        println!("  rejoin: {} (target 2000 ms)", spread(&rejoins));
    });
}
