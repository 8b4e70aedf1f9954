//! Without a token, only this machine is admitted.

use polyrail::{ErrorKind, Transport};
use polyrail_lab::{Host, Lab, Layout, Node, UNSHAPED, in_lab};

use crate::support::*;

fn without_token(setup: Setup) -> Setup {
    Setup { token: None, no_token: false, ..setup }
}

fn hosts(lab: &mut Lab, ipv6: bool) -> [Host; 2] {
    let wire = if ipv6 { Lab::ipv6_host } else { Lab::host };
    let hosts = [(); 2].map(|()| wire(lab, Layout::Routed, &[UNSHAPED; 2]));
    hosts[0].enter();
    hosts
}

fn another_host_is_refused(hosts: &[Host; 2], transport: Transport) {
    let remote = Remote::start_in(Node::on(&hosts[1]), &without_token(Setup::on(&hosts[1]).only(transport)));
    let far = remote.buffer(Memory::Caller, KIB, 2);
    // Neither the caller's own opt-out nor a token of its own opens the listener.
    for (token, no_token) in [(None, false), (None, true), (Some("a token".to_owned()), false)] {
        let engine = Setup { token, no_token, ..Setup::on(&hosts[0]).only(transport) }.start();
        let local = Buffer::new(&engine, Memory::Caller, KIB, 1);
        let refused = |result| assert_names(fails(ErrorKind::Unauthorized, result), "POLYRAIL_TOKEN");
        refused(promptly(|| engine.connect(&remote.address).map(drop)));
        let peer = engine.meet(&remote.card).unwrap();
        for direction in Direction::BOTH {
            refused(promptly(|| outcome(direction.start(&peer, &local, &far))));
        }
        refused(promptly(|| peer.regions().map(drop)));
        refused(promptly(|| outcome(peer.notify(b"let me in"))));
        local.assert_holds(1);
    }
    far.assert_holds(2);
    assert!(remote.messages().is_empty());
}

#[test]
fn another_host_is_refused_on_every_rail_and_told_of_the_token() {
    in_lab(|lab| {
        let hosts = hosts(lab, false);
        Rail::OFI.confine();
        for transport in [Transport::Tcp, Transport::Ofi, Transport::Ucx] {
            if has_library(transport) {
                another_host_is_refused(&hosts, transport);
            }
        }
    });
    in_lab(|lab| another_host_is_refused(&hosts(lab, true), Transport::Tcp));
}

fn every_address_of_this_machine_works(lab: &mut Lab, ipv6: bool) {
    let [host, _] = hosts(lab, ipv6);
    let mut names = vec!["localhost".to_owned(), "127.0.0.2".to_owned(), "::1".to_owned()];
    names.extend([0, 1].map(|rail| host.address(rail).to_string()));
    if !ipv6 {
        names.push(format!("::ffff:{}", host.address(1)));
        // The kernel gives connections to a second address of a subnet the first as their source.
        host.shell("ip address add 10.77.1.99/16 dev rail0");
        names.push("10.77.1.99".to_owned());
    }
    for setup in [Setup::default(), Setup::default().only(Transport::Tcp)].map(without_token) {
        let remote = Remote::start_in(Node::on(&host), &setup);
        let port = remote.address.rsplit_once(':').unwrap().1.parse().unwrap();
        let far = remote.buffer(Memory::Caller, MIB, 2);
        for (round, name) in (0..).zip(&names) {
            let engine = setup.start();
            let peer = engine.connect(&polyrail::with_port(name, port)).unwrap();
            Pair::round_trip(&peer, &Buffer::new(&engine, Memory::Caller, MIB, 1), &far, round);
        }
    }
}

#[test]
fn this_machine_needs_no_token_whatever_address_it_names() {
    in_lab(|lab| every_address_of_this_machine_works(lab, false));
    in_lab(|lab| every_address_of_this_machine_works(lab, true));
}

#[test]
fn an_engine_that_opts_out_admits_another_host_and_gains_no_way_back() {
    in_lab(|lab| {
        let hosts = hosts(lab, false);
        let open = Setup { no_token: true, ..without_token(Setup::on(&hosts[1])) };
        let pair = Pair::join(&without_token(Setup::on(&hosts[0])), Remote::start_in(Node::on(&hosts[1]), &open));
        pair.assert_works();
        pair.remote.call(pair.engine.card().to_bytes(), |site, card| {
            fails(ErrorKind::Unauthorized, site.meet(&card).regions());
        });
    });
}

#[test]
fn an_engine_without_a_token_gives_another_host_no_key_to_its_memory() {
    in_lab(|lab| {
        if !has_library(Transport::Ucx) {
            return;
        }
        let hosts = hosts(lab, false);
        let [near, far] = hosts.each_ref().map(|host| without_token(Setup::on(host).only(Transport::Ucx)));
        let pair = Pair::join(&near, Remote::start_in(Node::on(&hosts[1]), &Setup { no_token: true, ..far }));
        pair.assert_works();
        let notes: Vec<_> = pair.peer.lanes().into_iter().map(|lane| lane.note).collect();
        assert!(notes.iter().any(|note| note.ends_with("by messages alone")), "{notes:?}");
        assert!(!notes.iter().any(|note| note.contains("remote reads")), "{notes:?}");
    });
}
