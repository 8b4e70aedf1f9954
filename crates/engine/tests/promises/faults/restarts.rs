//! A peer comes back as a new incarnation.

use polyrail::ErrorKind;
use polyrail_lab::{Cut, Layout, Node, in_lab};

use crate::support::*;

/// Restarts the peer under a transfer. `crash` takes the old one away.
fn restart(pair: Pair, crash: impl FnOnce(Remote), start: impl FnOnce() -> Remote) -> Pair {
    let (local, far) = pair.buffers(Memory::Caller, MIB);
    let (old, Pair { peer, engine, remote }) = (far.descriptor, pair);
    Pair::round_trip(&peer, &local, &old, 1);
    let running = peer.submit(&Direction::Write.repeated(&local, &old, 100_000));
    crash(remote);
    let remote = start();
    let new = remote.buffer(Memory::Caller, MIB, 3);
    fails_with(&[ErrorKind::Stale, ErrorKind::Unreachable], promptly(|| outcome(running)));
    polyrail_lab::eventually("the old peer is known to be stale", || {
        outcome(Direction::Write.start(&peer, &local, &old)).unwrap_err().kind() == ErrorKind::Stale
    });
    new.assert_holds(3);
    let pair = Pair { peer: engine.connect(&remote.address).unwrap(), engine, remote };
    fails(ErrorKind::Stale, outcome(Direction::Write.start(&pair.peer, &local, &old)));
    pair.assert_works();
    pair
}

#[test]
fn a_neighbour_restarted_on_its_port_makes_old_handles_stale() {
    in_lab(|lab| {
        lab.bare_host().enter();
        let start = || Remote::local(&Setup::at("127.0.0.1:7000"));
        (0..3).fold(Pair::join(&Setup::loopback(), start()), |pair, _| restart(pair, drop, start));
    });
}

#[test]
fn a_peer_that_crashed_unheard_makes_old_handles_stale() {
    in_lab(|lab| {
        let [near, far] = [(); 2].map(|()| lab.host(Layout::Routed, &[1000; 2]));
        near.enter();
        let start = || Remote::start_in(Node::on(&far), &Setup::at(format!("{}:7000", far.address(0))));
        let lose_power = |remote| {
            (0..2).for_each(|rail| far.cut(rail, Cut::Silent));
            drop(remote);
        };
        let boot = || {
            let remote = start();
            (0..2).for_each(|rail| far.mend(rail));
            remote
        };
        let pair = restart(Pair::join(&Setup::on(&near), start()), drop, start);
        restart(pair, lose_power, boot);
    });
}
