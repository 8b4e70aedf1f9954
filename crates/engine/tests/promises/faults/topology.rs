//! Working pairs of rails are found, and all of them used, without configuration.

use polyrail::{Batch, ErrorKind, Stride, Transport};
use polyrail_lab::{Host, Lab, Layout, Node, UNSHAPED, alone, in_lab};

use crate::support::*;

/// Moves data one way until each of `rails` has carried at least `share` of a transfer.
#[track_caller]
pub(super) fn assert_spreads(pair: &Pair, direction: Direction, host: &Host, rails: &[usize], share: f64) {
    let (local, far) = pair.buffers(Memory::Caller, 16 * MIB);
    let mut carried = Vec::new();
    for seed in 10..20 {
        let before = host.wire_bytes();
        local.fill(seed);
        far.fill(seed + 100);
        done(direction.start(&pair.peer, &local, &far));
        match direction {
            Direction::Read => local.assert_holds(seed + 100),
            Direction::Write => far.assert_holds(seed),
        }
        carried = host.wire_bytes_since(&before);
        if rails.iter().all(|&rail| carried[rail] as f64 >= share * local.len() as f64) {
            return;
        }
    }
    panic!("{direction:?} left some of rails {rails:?} idle: {carried:?}");
}

fn unequal_counts_fill_every_rail(lab: &mut Lab, layout: Layout, near: &[u32], far: &[u32]) {
    let (pair, hosts) = Pair::on_new_hosts(lab, layout, near, far);
    for direction in Direction::BOTH {
        for host in &hosts {
            let rails: Vec<_> = (0..host.rails()).collect();
            assert_spreads(&pair, direction, host, &rails, 0.4 / rails.len() as f64);
        }
    }
}

#[test]
fn four_rails_meet_two() {
    in_lab(|lab| unequal_counts_fill_every_rail(lab, Layout::Routed, &[200; 4], &[400; 2]));
}

#[test]
fn one_rail_meets_four() {
    in_lab(|lab| unequal_counts_fill_every_rail(lab, Layout::Routed, &[800], &[200; 4]));
}

#[test]
fn three_rails_meet_two_without_source_routing() {
    in_lab(|lab| unequal_counts_fill_every_rail(lab, Layout::Plain, &[300; 3], &[450; 2]));
}

#[test]
fn work_follows_the_rates_when_they_change() {
    in_lab(|lab| {
        let (pair, [near, _far]) = Pair::on_new_hosts(lab, Layout::Isolated, &[400, 400, 400, 40], &[UNSHAPED; 4]);
        Direction::BOTH.into_iter().for_each(|direction| assert_spreads(&pair, direction, &near, &[0, 1, 2], 0.27));
        near.shape(0, 40);
        near.shape(3, 400);
        Direction::BOTH.into_iter().for_each(|direction| assert_spreads(&pair, direction, &near, &[1, 2, 3], 0.27));
    });
}

#[test]
fn isolated_subnets_in_shuffled_order_and_a_routed_rail_are_all_found() {
    in_lab(|lab| {
        let (mut near, mut far, mut router) = (lab.bare_host(), lab.bare_host(), lab.bare_host());
        let wire = |host: &mut Host, segment: usize, number: u8| {
            let rail = host.add_rail(segment, [10, 77, segment as u8, number].into(), 24);
            host.shape(rail, 200);
        };
        [0, 1, 2, 3, 8].into_iter().for_each(|segment| wire(&mut near, segment, 1));
        [2, 9, 3, 1, 0].into_iter().for_each(|segment| wire(&mut far, segment, 2));
        [8, 9].into_iter().for_each(|segment| wire(&mut router, segment, 254));
        router.shell("echo 1 >/proc/sys/net/ipv4/ip_forward");
        near.shell("ip route add 10.77.9.0/24 via 10.77.8.254");
        far.shell("ip route add 10.77.8.0/24 via 10.77.9.254");
        let pair = Pair::between(&near, &far);
        Direction::BOTH
            .into_iter()
            .for_each(|direction| assert_spreads(&pair, direction, &near, &[0, 1, 2, 3, 4], 0.08));
    });
}

#[test]
fn a_bridge_with_the_same_address_on_both_hosts_is_skipped() {
    in_lab(|lab| {
        let hosts = [5, 6].map(|own_segment| {
            let mut host = lab.bare_host();
            host.add_rail(own_segment, [172, 17, 0, 1].into(), 16);
            host.add_rail(0, [10, 77, 0, own_segment as u8].into(), 24);
            host
        });
        hosts[0].enter();
        // With the same port and name too, only identity tells the two engines apart.
        let setup = Setup::at("0.0.0.0:7000").named("twin");
        let (engine, remote) = (setup.start(), Remote::start_in(Node::on(&hosts[1]), &setup));
        let pair = Pair { peer: engine.meet(&remote.card).unwrap(), engine, remote };
        Direction::BOTH.into_iter().for_each(|direction| assert_spreads(&pair, direction, &hosts[0], &[1], 1.0));
        for lane in pair.peer.survey(millis(500)).unwrap() {
            let works = lane.transport == Transport::Tcp && lane.local == "rail1" && lane.remote == "rail1";
            assert!(works || (lane.bytes == 0 && lane.up == 0), "{} to {} was used", lane.local, lane.remote);
        }
    });
}

#[test]
fn the_same_address_on_another_host_is_not_this_host() {
    in_lab(|lab| {
        let hosts = [(); 2].map(|()| lab.bare_host());
        hosts[0].enter();
        let setup = Setup::at("127.0.0.1:7000").named("twin");
        let (neighbour, stranger) = (Remote::local(&setup), Remote::start_in(Node::on(&hosts[1]), &setup));
        let pair = Pair::join(&Setup::loopback(), neighbour);
        let ((local, near), far) = (pair.buffers(Memory::Memfd, KIB), stranger.buffer(Memory::Memfd, KIB, 3));
        let write =
            |peer: polyrail::Peer| outcome(Direction::Write.start(&peer.with_timeout(millis(500)), &local, &far));
        let kinds = [ErrorKind::Stale, ErrorKind::Unreachable, ErrorKind::TimedOut];
        fails_with(&kinds, pair.engine.meet(&stranger.card).and_then(write));
        near.assert_holds(2);
        far.assert_holds(3);
        pair.assert_works();
    });
}

#[test]
fn chosen_rails_are_the_only_ones_used() {
    in_lab(|lab| {
        let hosts = [(); 2].map(|()| lab.host(Layout::Isolated, &[400; 3]));
        hosts[0].enter();
        let setup = Setup { rails: vec!["rail0".into(), "10.77.2.0/24".into()], ..Setup::on(&hosts[0]) };
        let pair = Pair::join(&setup, Remote::on(&hosts[1]));
        assert_spreads(&pair, Direction::Write, &hosts[0], &[0, 2], 0.3);
        assert!(hosts[0].wire_bytes()[1] < 10_000);
        assert!(pair.engine.rails().iter().any(|rail| rail.name == "rail1" && rail.unused.is_some()));
    });
}

#[test]
fn scattered_pages_share_packets_and_acknowledgements() {
    in_lab(|lab| {
        let (pair, [near, _far]) = Pair::on_new_hosts(lab, Layout::Plain, &[UNSHAPED], &[UNSHAPED]);
        let (page, count) = (4 * KIB, 100_000);
        let (local, far) = pair.buffers(Memory::Caller, 2000 * page);
        let (every_other, mut batch) = (Stride { offset: 0, step: 2 * page as u64 }, Batch::write());
        (0..count / 1000).for_each(|_| batch.push_strided(&local, every_other, &far, every_other, page, 1000).unwrap());
        done(pair.peer.submit(&batch));
        let pages = (0..1000).map(|index| Piece { at: 2 * index * page, seed: 1, from: 2 * index * page, len: page });
        far.assert_pieces(2, &pages.collect::<Vec<_>>());
        let answers: usize = near.shell("cat /sys/class/net/rail0/statistics/rx_packets").trim().parse().unwrap();
        assert!(answers < count / 3, "{answers} packets came back for {count} pages");
    });
}

/// The transport that carried a pair's bytes, and its lane's note.
fn path_taken(pair: &Pair) -> (Transport, String) {
    let (local, far) = pair.buffers(Memory::Caller, 8 * MIB);
    Pair::round_trip(&pair.peer, &local, &far, 1);
    let mut used: Vec<_> = pair.peer.lanes().into_iter().filter(|lane| lane.bytes > 0).collect();
    assert_eq!(used.len(), 1);
    used.pop().map(|lane| (lane.transport, lane.note)).unwrap()
}

#[test]
fn processes_on_one_host_choose_the_host_rail_and_say_how_it_copies() {
    alone(|| {
        let path = || path_taken(&Pair::join(&Setup::loopback(), Remote::local(&Setup::loopback())));
        assert_eq!(path().0, Transport::Host);
        Rail::CONFINED_HOST.confine();
        let (transport, note) = path();
        assert_eq!(transport, Transport::Host);
        assert_names(note, "process_vm_readv");
    });
}

#[test]
fn a_neighbour_without_the_host_rail_is_reached_by_tcp_unless_that_is_ruled_out() {
    alone(|| {
        let pair = Pair::join(&Setup::loopback(), Remote::local(&Rail::TCP.setup()));
        assert_eq!(path_taken(&pair).0, Transport::Tcp);
        let strict = Rail::HOST.setup().start();
        let ping = |peer: polyrail::Peer| outcome(peer.ping());
        assert_names(
            fails(ErrorKind::Unreachable, promptly(|| strict.meet(&pair.remote.card).and_then(ping))),
            "no kind of rail in common",
        );
        fails(ErrorKind::Unreachable, promptly(|| strict.connect(&pair.remote.address).and_then(ping)));
    });
}

#[test]
fn containers_that_share_a_folder_use_the_host_rail_and_leave_the_folder_empty() {
    in_lab(|lab| {
        let hosts = [(); 2].map(|()| lab.host(Layout::Plain, &[UNSHAPED]));
        let folder = std::path::Path::new("/dev/shm").join(format!("polyrail-test-{}", std::process::id()));
        std::fs::create_dir(&folder).unwrap();
        let setup = |host| Setup { host_dir: Some(folder.clone()), ..Setup::on(host) };
        hosts[0].enter();
        let pair = Pair::join(&setup(&hosts[0]), Remote::start_in(Node::on(&hosts[1]), &setup(&hosts[1])));
        let path = path_taken(&pair).0;
        pair.engine.close();
        pair.remote.call((), |site, ()| site.engine().close());
        std::fs::remove_dir(&folder).unwrap();
        assert_eq!(path, Transport::Host);
    });
}
