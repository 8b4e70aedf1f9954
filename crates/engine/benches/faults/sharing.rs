//! How peers, rails and transfers share the links.

use std::thread::sleep;
use std::time::{Duration, Instant};

use polyrail_lab::{Cut, Lab, Layout};

use crate::support::*;

/// Mbit/s of one verified transfer that copies `local` `times` over, while `midway` runs.
fn rate(pair: &Pair, (local, far): &(Buffer, Far), direction: Direction, times: usize, midway: impl FnOnce()) -> f64 {
    local.fill(1);
    far.fill(2);
    let transfer = pair.peer.submit(&direction.repeated(local, far, times)).unwrap();
    midway();
    transfer.wait().unwrap();
    let source = if direction == Direction::Write { 1 } else { 2 };
    local.assert_holds(source);
    far.assert_holds(source);
    (8 * local.len() * times) as f64 / 1e6 / transfer.elapsed().as_secs_f64()
}

pub fn dead_peer(lab: &mut Lab) {
    let (pair, _hosts) = Pair::on_new_hosts(lab, Layout::Routed, &[1000; 4], &[1000; 4]);
    let host = lab.host(Layout::Routed, &[1000; 4]);
    let (buffers, doomed) = (pair.buffers(Memory::Caller, 64 * MIB), Remote::on(&host));
    rate(&pair, &buffers, Direction::Write, 2, || ());
    let alone = rate(&pair, &buffers, Direction::Write, 20, || ());

    let (source, target) =
        (Buffer::new(&pair.engine, Memory::Caller, 4 * MIB, 3), doomed.buffer(Memory::Caller, 4 * MIB, 4));
    let peer = pair.engine.connect(&doomed.address).unwrap();
    let backlog: Vec<_> = (0..2000).map(|_| Direction::Write.start(&peer, &source, &target).unwrap()).collect();
    sleep(millis(300));
    (0..4).for_each(|rail| host.cut(rail, Cut::Silent));
    let beside = rate(&pair, &buffers, Direction::Write, 20, || ());
    assert!(backlog.last().unwrap().test().is_none());
    let kept = 100.0 * beside / alone;
    println!("Live peer: {alone:.0} Mbit/s alone, {beside:.0} beside a silent peer's backlog: {kept:.1}% (target 90%)");
}

pub fn changing_rates(lab: &mut Lab) {
    const RATES: [u32; 4] = [400, 400, 400, 40];
    let (pair, hosts) = Pair::on_new_hosts(lab, Layout::Routed, &RATES, &RATES);
    let buffers = pair.buffers(Memory::Caller, 64 * MIB);
    let slow_down = |slow: usize, fast: usize| {
        hosts.iter().for_each(|host| host.shape(slow, 40));
        hosts.iter().for_each(|host| host.shape(fast, 400));
    };
    rate(&pair, &buffers, Direction::Write, 1, || ());
    for (direction, slow, fast) in [(Direction::Write, 0, 3), (Direction::Read, 3, 0)] {
        let share = |mbits: f64| 100.0 * mbits / f64::from(RATES.iter().sum::<u32>());
        let steady = share(rate(&pair, &buffers, direction, 8, || ()));
        let changed = share(rate(&pair, &buffers, direction, 8, || {
            sleep(millis(1500));
            slow_down(slow, fast);
        }));
        println!(
            "{direction:?} over 400/400/400/40 Mbit/s: {steady:.1}% of the sum, \
             {changed:.1}% with two rails' rates swapped midway (target 90%)"
        );
    }
}

pub fn latency_beside_bulk(lab: &mut Lab) {
    let (pair, _hosts) = Pair::on_new_hosts(lab, Layout::Routed, &[1000; 4], &[1000; 4]);
    let ((bulk, bulk_far), (small, far)) = (pair.buffers(Memory::Caller, 64 * MIB), pair.buffers(Memory::Caller, 8));
    for direction in [None, Some(Direction::Write), Some(Direction::Read)] {
        let load = direction.map(|direction| pair.peer.submit(&direction.repeated(&bulk, &bulk_far, 1000)).unwrap());
        sleep(millis(300));
        let time = |seed| {
            sleep(millis(1));
            small.fill(seed);
            let start = Instant::now();
            done(Direction::Write.start(&pair.peer, &small, &far));
            start.elapsed()
        };
        let times: Vec<Duration> = (1..=1000).map(time).collect();
        far.assert_holds(1000);
        assert!(load.is_none_or(|load| load.cancel().is_err()), "the bulk ended too soon");
        let beside = direction.map_or("alone".to_owned(), |direction| format!("beside a bulk {direction:?}"));
        let [median, tail] = [0.5, 0.99].map(|fraction| quantile(&times, fraction));
        println!(
            "8-byte write each millisecond, 4x1000 Mbit/s, {beside}: median {median:.0?}, 99th percentile {tail:.0?}"
        );
    }
}
