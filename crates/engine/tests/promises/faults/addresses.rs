//! Every way to write an address or a size.

use polyrail::{ErrorKind, Transport, parse_size};
use polyrail_lab::{Layout, Node, UNSHAPED, in_lab};

use crate::support::*;

#[test]
fn hosts_with_ipv6_alone_use_all_their_rails() {
    in_lab(|lab| {
        let hosts = [&[400; 2][..], &[300; 3]].map(|mbits| lab.ipv6_host(Layout::Routed, mbits));
        hosts[0].enter();
        let bare = Setup::at(hosts[0].address(0).to_string());
        let pair = Pair::join(&bare, Remote::start_in(Node::on(&hosts[1]), &Setup::at("[fd77::2:1]:7000")));
        assert_eq!(pair.remote.address, "[fd77::2:1]:7000");
        let (local, far) = pair.buffers(Memory::Caller, 8 * MIB);
        (0..3).for_each(|round| Pair::round_trip(&pair.peer, &local, &far, round));
        assert!(hosts.iter().flat_map(|host| host.wire_bytes()).all(|bytes| bytes > 2 * MIB as u64));
    });
}

#[test]
fn a_link_local_address_works_with_its_zone() {
    in_lab(|lab| {
        let hosts = [1, 2].map(|number| {
            let mut host = lab.bare_host();
            host.add_rail(0, format!("fe80::{number}").parse().unwrap(), 64);
            host
        });
        hosts[0].enter();
        let remote = Remote::start_in(Node::on(&hosts[1]), &Setup::at("[fe80::2%rail0]:7000"));
        let engine = Setup::at("fe80::1%rail0").start();
        assert_names(fails(ErrorKind::BadAddress, engine.connect("[fe80::2%nosuch]:7000")), "nosuch");
        Pair { peer: engine.connect("[fe80::2%rail0]:7000").unwrap(), engine, remote }.assert_works();
    });
}

#[test]
fn loopback_is_reached_by_name_and_in_both_families() {
    // On a host of the lab, a name that is not found locally reaches no resolver.
    in_lab(|lab| {
        lab.bare_host().enter();
        for (listen, dial) in
            [("localhost:7000", "localhost:7000"), ("[::1]:7001", "[::1]:7001"), ("127.0.0.1:7002", "localhost:7002")]
        {
            let remote = Remote::local(&Setup::at(listen).only(Transport::Tcp));
            let engine = Setup::at(listen.rsplit_once(':').unwrap().0).only(Transport::Tcp).start();
            Pair { peer: engine.connect(dial).unwrap(), engine, remote }.assert_works();
        }
        assert_names(fails(ErrorKind::BadAddress, polyrail::resolve("nowhere.invalid:1")), "nowhere.invalid");
        assert_names(Setup::at("10.77.9.9").builder().start().expect_err("no rail has that address"), "10.77.9.9");
    });
}

#[test]
fn an_engine_given_loopback_listens_nowhere_else_and_one_given_nothing_everywhere() {
    in_lab(|lab| {
        let host = lab.host(Layout::Isolated, &[UNSHAPED; 2]);
        host.enter();
        let listeners = || -> Vec<String> {
            host.shell("ss -Hltn").lines().map(|line| line.split_whitespace().nth(3).unwrap().to_owned()).collect()
        };
        let private = Setup::loopback().start();
        assert!(listeners().iter().all(|address| address.starts_with("127.0.0.1")), "{:?}", listeners());
        drop(private);
        let _dialler = Setup::default().builder().dial_only().start().unwrap();
        assert_eq!(listeners(), [""; 0]);

        let public = Setup::default().start();
        let visitor = Remote::on(&lab.host(Layout::Isolated, &[UNSHAPED; 2]));
        for rail in 0..2 {
            let address = format!("{}:{}", host.address(rail), public.address().port());
            let met = visitor.call(address, |site, address| site.engine().connect(&address).unwrap().incarnation());
            assert_eq!(met, public.incarnation());
        }
    });
}

#[test]
fn sizes_are_read_as_people_type_them() {
    let good =
        [("512mb", 512 << 20), ("1.5G", 3 << 29), ("16 MiB", 16 << 20), ("16 MB", 16 << 20), ("0", 0), ("4097", 4097)];
    good.into_iter().for_each(|(text, size)| assert_eq!(parse_size(text).unwrap(), size, "{text}"));
    for bad in ["-5", "50%", "", "G", "1e3", "nan", "1..5k", "18446744073709551616", "16777216T"] {
        assert_names(fails(ErrorKind::Invalid, parse_size(bad)), bad);
    }
}
