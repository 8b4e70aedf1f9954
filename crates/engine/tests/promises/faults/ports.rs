//! Ports and descriptors are scarce.

use std::collections::HashSet;
use std::fs::File;
use std::net::TcpListener;
use std::thread;

use polyrail_lab::{Layout, UNSHAPED, Usage, alone, in_lab};

use crate::support::*;

pub(super) fn limit_descriptors(count: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid `rlimit`.
    let status = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = count.min(limit.rlim_max);
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit)
    };
    assert_eq!(status, 0);
}

#[test]
fn many_small_transfers_need_only_a_few_ports() {
    in_lab(|lab| {
        let hosts = [(); 2].map(|()| lab.host(Layout::Routed, &[UNSHAPED; 2]));
        hosts[0].shell("echo 40000 40063 >/proc/sys/net/ipv4/ip_local_port_range");
        let pair = Pair::between(&hosts[0], &hosts[1]);
        let (local, far) = pair.buffers(Memory::Caller, 8000);
        let before = Usage::of_this_process();
        for seed in 10..110 {
            local.fill(seed);
            (0..1000).for_each(|word| drop(pair.peer.write(&local, 8 * word, &far, 8 * word as u64, 8).unwrap()));
            done(pair.peer.flush());
            far.assert_holds(seed);
        }
        assert!(is_flat(before, Usage::of_this_process()));
    });
}

#[test]
fn engines_started_together_get_distinct_reachable_ports() {
    in_lab(|lab| {
        let host = lab.host(Layout::Plain, &[UNSHAPED; 2]);
        host.shell("echo 40000 40399 >/proc/sys/net/ipv4/ip_local_port_range");
        let visitor = Remote::on(&lab.host(Layout::Plain, &[UNSHAPED]));
        host.enter();
        limit_descriptors(4096);
        // Some ports are taken on the second rail only, where a port chosen for the first would clash.
        let taken = |port: u16| TcpListener::bind((host.address(port as usize % 2), port)).unwrap();
        let _occupied: Vec<_> = (40000..40400).step_by(3).map(taken).collect();
        let start = |index| Setup::on(&host).named(&format!("engine {index}")).start();
        let engines: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = (0..64).map(|index| scope.spawn(move || start(index))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let addresses: Vec<_> = engines.iter().map(|engine| engine.address().to_string()).collect();
        assert_eq!(addresses.iter().collect::<HashSet<_>>().len(), 64);
        visitor.call(addresses, |site, addresses| {
            for (index, address) in addresses.iter().enumerate() {
                let peer = site.engine().connect(address).unwrap();
                assert_eq!(peer.name(), format!("engine {index}"));
                assert_eq!(peer.survey(SOON).unwrap().iter().filter(|lane| lane.up > 0).count(), 2);
            }
        });
    });
}

#[test]
fn descriptors_may_have_high_numbers() {
    alone(|| {
        limit_descriptors(4096);
        let _files: Vec<_> = (0..2000).map(|_| File::open("/dev/null").unwrap()).collect();
        [Rail::TCP, Rail::HOST].iter().for_each(|rail| rail.pair().assert_works());
    });
}

#[test]
fn an_engine_out_of_descriptors_neither_spins_nor_stays_deaf() {
    alone(|| {
        for rail in [Rail::TCP, Rail::HOST] {
            let remote = Remote::local(&rail.setup());
            remote.call((), |_, ()| limit_descriptors(0));
            let engine = rail.setup().start();
            let peer = engine.meet(&remote.card).unwrap();
            let (before, ping) = (remote.usage(), peer.ping().unwrap());
            assert!(ping.wait_for(millis(500)).is_none());
            let spent = remote.usage().cpu - before.cpu;
            assert!(spent < millis(100), "it spent {spent:?} failing to accept");
            remote.call((), |_, ()| limit_descriptors(1024));
            promptly(|| ping.wait()).unwrap();
            Pair { peer, engine, remote }.assert_works();
        }
    });
}
