//! One peer's trouble is not another's.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU64, Ordering};

use polyrail::{Atomic, ErrorKind, RemoteRegion};
use polyrail_lab::{Cut, Layout, Usage, alone, eventually, in_lab};

use crate::support::*;

#[test]
fn a_dead_peer_with_a_backlog_does_not_hold_up_a_live_one() {
    in_lab(|lab| {
        let (pair, _hosts) = Pair::on_new_hosts(lab, Layout::Routed, &[1000; 2], &[1000; 2]);
        let hosts = [(); 2].map(|()| lab.host(Layout::Routed, &[1000; 2]));
        let [silent, stopped] = hosts.each_ref().map(Remote::on);
        let (local, far) = pair.buffers(Memory::Caller, 4 * MIB);
        let source = Buffer::new(&pair.engine, Memory::Memfd, 4 * MIB, 3);
        let backlog = [&silent, &stopped].map(|remote| {
            let (peer, far) = (pair.engine.connect(&remote.address).unwrap(), remote.buffer(Memory::Memfd, 4 * MIB, 2));
            (0..500).map(|_| Direction::Write.start(&peer, &source, &far).unwrap()).collect::<Vec<_>>()
        });
        (0..2).for_each(|rail| hosts[0].cut(rail, Cut::Silent));
        stopped.pause();
        promptly(|| (0..20).for_each(|round| Pair::round_trip(&pair.peer, &local, &far, round)));
        assert!(backlog.iter().all(|transfers| transfers.last().unwrap().test().is_none()));
        promptly(|| drop(source));
    });
}

#[test]
fn a_listener_that_resets_every_connection_is_dialled_with_restraint() {
    in_lab(|lab| {
        lab.bare_host().enter();
        let Pair { peer, engine: _engine, remote } = Rail::TCP.pair();
        let address = remote.address.clone();
        drop(remote);
        static ACCEPTED: AtomicU64 = AtomicU64::new(0);
        let mock = TcpListener::bind(address).unwrap();
        std::thread::spawn(move || mock.incoming().for_each(|_| _ = ACCEPTED.fetch_add(1, Ordering::Relaxed)));
        let (before, start) = (Usage::of_this_process(), std::time::Instant::now());
        while start.elapsed() < millis(1500) {
            let kinds = [ErrorKind::Unreachable, ErrorKind::TimedOut];
            fails_with(&kinds, outcome(peer.with_timeout(millis(500)).ping()));
        }
        let accepted = ACCEPTED.load(Ordering::Relaxed);
        assert!((1..100).contains(&accepted), "{accepted} dials in {:?}", start.elapsed());
        assert!(is_flat(before, Usage::of_this_process()));
    });
}

fn everyone_meets_everyone_at_once(rail: Rail) {
    let nodes = [(); 8].map(|()| Remote::local(&rail.setup()));
    for _ in 0..15 {
        let everyone = nodes.each_ref().map(|node| {
            node.call(rail.setup(), |site, setup| {
                *site = Site { engine: Some(setup.start()), ..Site::default() };
                let counter = Buffer::new(site.engine(), Memory::Memfd, 8, 0);
                counter.write_from(0, &[0; 8]).unwrap();
                (site.engine().card().to_bytes(), site.keep(counter).1)
            })
        });
        let replies = nodes.each_ref().map(|node| {
            node.start(everyone.clone(), |site, everyone| {
                let adds = everyone.map(|(card, counter)| {
                    site.meet(&card).atomic(&RemoteRegion::from_bytes(&counter).unwrap(), 0, Atomic::Add(1u64))
                });
                assert!(adds.into_iter().map(done).all(|earlier| earlier < 8));
                site.peers.iter().map(|peer| lane_total(peer, |lane| lane.dials)).max().unwrap()
            })
        });
        replies.into_iter().for_each(|dials| assert!(dials.wait() <= 4));
        nodes.iter().for_each(|node| assert_eq!(node.call((), |site, ()| site.buffers[0].word(0)), 8));
    }
    assert!(nodes.iter().all(|node| node.usage().descriptors < 100));
}

#[test]
fn eight_peers_dial_each_other_at_once() {
    alone(|| [Rail::TCP, Rail::HOST].into_iter().for_each(everyone_meets_everyone_at_once));
}

#[test]
fn lanes_close_with_their_peer_and_threads_do_not_follow_peers() {
    alone(|| {
        for rail in [Rail::TCP, Rail::HOST] {
            let crowd = Remote::local(&rail.setup());
            let addresses = crowd.call(rail.setup(), |_, setup| {
                (0..30).map(|_| Box::leak(Box::new(setup.start())).address().to_string()).collect::<Vec<_>>()
            });
            let engine = rail.setup().start();
            let before = Usage::of_this_process();
            let peers: Vec<_> = addresses.iter().map(|address| engine.connect(address).unwrap()).collect();
            peers.iter().for_each(|peer| done(peer.ping()));
            assert!(Usage::of_this_process().threads <= before.threads + 2);
            drop(peers);
            eventually("the lanes close", || is_flat(before, Usage::of_this_process()));
        }
    });
}
