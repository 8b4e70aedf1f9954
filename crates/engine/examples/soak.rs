//! Runs verified traffic while rails flap and peers are paused and killed. Start it with `scripts/soak`.

#[path = "../tests/promises/support/mod.rs"]
#[allow(dead_code, unused_imports)]
mod support;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use polyrail::{Atomic, Engine, ErrorKind, Peer, RemoteRegion};
use polyrail_lab::{Cut, Host, Lab, Layout, Node, Usage};
use support::*;

const LEN: usize = 4 * MIB;
static VERIFIED: AtomicU64 = AtomicU64::new(0);

/// Writes a random length with a signal and a notification, reads it back, and checks that all happened once.
fn exchange(
    peer: &Peer,
    local: &Buffer,
    far: &RemoteRegion,
    counter: &RemoteRegion,
    round: u64,
) -> polyrail::Result<()> {
    let len = 1 + (fastrand::usize(0..LEN) >> fastrand::u32(0..12));
    let (mut write, offset) = (Direction::Write.batch(), fastrand::usize(0..=LEN - len));
    write.push(local, offset, far, offset as u64, len)?;
    write.set_signal(counter, 0, Atomic::Add(1u64))?;
    write.set_notification(Some(&round.to_le_bytes()))?;
    local.fill(2 * round);
    outcome(peer.submit(&write))?;
    local.fill(2 * round + 1);
    outcome(peer.read(local, offset, far, offset as u64, len))?;
    local.assert_pieces(2 * round + 1, [Piece { at: offset, seed: 2 * round, from: offset, len }]);
    assert_eq!(outcome(peer.atomic(counter, 0, Atomic::Add(1u64)))?, 2 * round - 1);
    VERIFIED.fetch_add(2 * len as u64, Relaxed);
    sleep(millis(20));
    Ok(())
}

/// Exchanges with `remote` while `meanwhile` runs. Only a peer that is `mortal` may fail.
fn drive(engine: &Engine, remote: &Remote, mortal: bool, meanwhile: impl FnOnce()) {
    let memory = Memory::ALL[fastrand::usize(0..4)];
    let (local, far) = (Buffer::new(engine, memory, LEN, 0), remote.buffer(memory, LEN, 0).descriptor);
    let (peer, counter) = (engine.meet(&remote.card).unwrap(), remote.words(memory, 1).descriptor);
    let peer = peer.with_timeout(if mortal { millis(2000) } else { 3 * SOON });
    let mut alive = true;
    let work = |round| match alive.then(|| exchange(&peer, &local, &far, &counter, round)) {
        Some(Err(error)) => {
            let expected = [ErrorKind::Unreachable, ErrorKind::TimedOut, ErrorKind::Stale];
            assert!(mortal && expected.contains(&error.kind()), "{error}");
            alive = false;
        }
        Some(Ok(())) => {}
        None => sleep(millis(20)),
    };
    repeat_during(work, meanwhile);
}

/// Starts peers one after another, and kills each under traffic. Returns how many.
fn kill_peers(engine: &Engine, start: impl Fn() -> Remote, end: Instant) -> usize {
    let one_life = |remote: Remote| {
        drive(engine, &remote, true, || {
            sleep(millis(fastrand::u64(200..4000)));
            remote.signal(libc::SIGKILL);
            sleep(millis(100));
        });
    };
    std::iter::repeat_with(start).take_while(|_| Instant::now() < end).map(one_life).count()
}

/// Cuts one rail at a time, so that every pair of hosts keeps a way through. Returns how many.
fn flap(hosts: &[Host], end: Instant) -> usize {
    let one_flap = |host: &Host| {
        let rail = fastrand::usize(0..host.rails());
        host.cut(rail, Cut::ALL[fastrand::usize(0..4)]);
        sleep(millis(fastrand::u64(0..1500)));
        host.mend(rail);
        sleep(millis(fastrand::u64(0..700)));
    };
    hosts.iter().cycle().take_while(|_| Instant::now() < end).map(one_flap).count()
}

/// Checks the steady peer's notifications, pauses it now and then, and samples both processes.
fn watch(steady: &Remote, end: Instant) -> Vec<[Usage; 2]> {
    let (mut samples, mut expected) = (Vec::new(), 1u64..);
    while Instant::now() < end {
        sleep(millis(1000));
        for message in steady.messages() {
            assert_eq!(message, expected.next().unwrap().to_le_bytes());
        }
        samples.push([Usage::of_this_process(), steady.usage()]);
        if samples.len() % 10 == 0 {
            steady.pause();
            sleep(millis(fastrand::u64(0..1500)));
            steady.resume();
        }
    }
    samples
}

/// Each resource's median, since peers and lanes come and go.
fn typical(samples: &[[Usage; 2]], process: usize) -> Usage {
    let median = |field: fn(&Usage) -> u64| {
        let mut values: Vec<_> = samples.iter().map(|sample| field(&sample[process])).collect();
        values.sort_unstable();
        values[values.len() / 2]
    };
    Usage {
        cpu: Duration::ZERO,
        memory: median(|usage| usage.memory),
        threads: median(|usage| usage.threads as u64) as usize,
        descriptors: median(|usage| usage.descriptors as u64) as usize,
    }
}

fn main() {
    let seconds = std::env::args().nth(1).map_or(Some(600), |text| text.parse().ok().filter(|&seconds| seconds >= 20));
    let seconds: u64 = seconds.expect("the first argument is the number of seconds to run, 20 or more");
    let transport = std::env::args().nth(2).unwrap_or("tcp".into());
    let layout = match &*transport {
        "tcp" | "ofi" => Layout::Routed,
        // On one subnet, UCX 1.13 sends everything through one interface.
        "ucx" => Layout::Isolated,
        _ => panic!("the rail between hosts is tcp, ofi or ucx"),
    };
    let Some(mut lab) = Lab::new() else { std::process::exit(1) };
    let hosts = [&[200; 4][..], &[300; 3], &[400, 100]].map(|mbits| lab.host(layout, mbits));
    let setup = |host: usize, port| {
        let transports = vec!["host".to_owned(), transport.clone()];
        Setup { transports, ..Setup::at(format!("{}:{port}", hosts[host].address(0))) }
    };
    let start = |host: usize, port| Remote::start_in(Node::on(&hosts[host]), &setup(host, port));
    hosts[0].enter();
    let (engine, steady) = (setup(0, 0).start(), start(1, 0));
    let end = Instant::now() + Duration::from_secs(seconds);

    let (mut samples, mut counts) = (Vec::new(), [0; 3]);
    drive(&engine, &steady, false, || {
        counts = thread::scope(|scope| {
            let workers = [
                scope.spawn(|| flap(&hosts, end)),
                scope.spawn(|| kill_peers(&engine, || start(2, 7000), end)),
                scope.spawn(|| kill_peers(&engine, || start(0, 0), end)),
            ];
            samples = watch(&steady, end);
            workers.map(|worker| worker.join().unwrap())
        });
    });

    let ([flaps, far_kills, near_kills], mib) = (counts, VERIFIED.load(Relaxed) >> 20);
    println!(
        "{seconds} s: {mib} MiB verified, {flaps} cuts, {far_kills} {transport} peers and {near_kills} host peers killed"
    );
    let fifth = samples.len() / 5;
    for (process, name) in ["initiator", "steady target"].into_iter().enumerate() {
        let (early, late) = (typical(&samples[fifth..2 * fifth], process), typical(&samples[4 * fifth..], process));
        let show = |usage: Usage| {
            format!("{} MiB, {} threads, {} descriptors", usage.memory >> 20, usage.threads, usage.descriptors)
        };
        println!("{name}: {} in the second fifth; {} in the last", show(early), show(late));
        assert!(is_flat(early, late), "the {name} grew");
    }
}
