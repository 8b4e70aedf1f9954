//! Rails are cut and mended under traffic.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, sleep};

use polyrail::{Atomic, ErrorKind};
use polyrail_lab::{Cut, Host, Lab, Layout, Usage, eventually, in_lab};

use crate::support::*;

/// Runs verified traffic during `faults`, which is given a way to wait until more of it has completed.
pub(super) fn under_traffic(pair: &Pair, faults: impl FnOnce(&dyn Fn())) {
    let ((local, far), rounds) = (pair.buffers(Memory::Caller, 4 * MIB), AtomicU64::new(0));
    let (peer, far) = (pair.peer.with_timeout(SOON), far.descriptor);
    let work = |round| {
        Pair::round_trip(&peer, &local, &far, round);
        rounds.store(round, Ordering::Relaxed);
    };
    let progress = || {
        let seen = rounds.load(Ordering::Relaxed);
        eventually("transfers complete", || rounds.load(Ordering::Relaxed) >= seen + 2);
    };
    repeat_during(work, || faults(&progress));
}

#[track_caller]
pub(super) fn await_traffic(host: &Host, rail: usize) {
    let before = host.wire_bytes();
    promptly(|| {
        eventually(&format!("rail {rail} carries traffic"), || {
            sleep(millis(20));
            host.wire_bytes_since(&before)[rail] > MIB as u64
        })
    });
}

fn survives_on_every_rail(lab: &mut Lab, layout: Layout, cut: Cut) {
    let (pair, hosts) = Pair::on_new_hosts(lab, layout, &[400; 4], &[400; 4]);
    under_traffic(&pair, |progress| {
        // The first rail of each side is the one that the peers met on.
        for (side, rail) in [(1, 0), (0, 1), (1, 2), (0, 3), (0, 0)] {
            await_traffic(&hosts[side], rail);
            hosts[side].cut(rail, cut);
            progress();
            hosts[side].mend(rail);
            await_traffic(&hosts[side], rail);
        }
    });
}

#[test]
fn any_rail_may_lose_its_carrier_and_rejoin() {
    in_lab(|lab| survives_on_every_rail(lab, Layout::Routed, Cut::Carrier));
}

#[test]
fn any_rail_may_fall_silent_and_rejoin() {
    in_lab(|lab| survives_on_every_rail(lab, Layout::Plain, Cut::Silent));
}

#[test]
fn any_rail_may_stop_receiving_and_rejoin() {
    in_lab(|lab| survives_on_every_rail(lab, Layout::Isolated, Cut::Inbound));
}

#[test]
fn any_rail_may_stop_sending_and_rejoin() {
    in_lab(|lab| survives_on_every_rail(lab, Layout::Routed, Cut::Outbound));
}

#[test]
fn one_living_lane_is_enough() {
    in_lab(|lab| {
        let (pair, [near, far]) = Pair::on_new_hosts(lab, Layout::Routed, &[1000; 3], &[1000; 3]);
        under_traffic(&pair, |progress| {
            progress();
            // What is left is a pair of rails that need not have had a lane.
            near.cut(0, Cut::Silent);
            near.cut(2, Cut::Carrier);
            far.cut(0, Cut::Outbound);
            far.cut(1, Cut::Inbound);
            progress();
        });
    });
}

#[test]
fn an_idle_peer_is_reached_after_the_rail_of_its_only_lane_is_cut() {
    in_lab(|lab| {
        let (pair, hosts) = Pair::on_new_hosts(lab, Layout::Routed, &[1000; 2], &[1000; 2]);
        let peer = pair.peer.with_timeout(SOON);
        for (host, rail) in [(1, 0), (1, 1), (0, 0), (0, 1)] {
            done(peer.ping());
            hosts[host].cut(rail, Cut::Silent);
            promptly(|| done(peer.ping()));
            hosts[host].mend(rail);
        }
    });
}

#[test]
fn rails_that_are_down_at_the_start_join_later() {
    in_lab(|lab| {
        let hosts = [(); 2].map(|()| lab.host(Layout::Routed, &[400; 3]));
        hosts[0].cut(1, Cut::Carrier);
        hosts[1].cut(0, Cut::Silent);
        hosts[1].cut(2, Cut::Carrier);
        hosts[0].enter();
        let (engine, remote) = (Setup::on(&hosts[0]).start(), Remote::on(&hosts[1]));
        let pair = Pair { peer: engine.meet(&remote.card).unwrap(), engine, remote };
        under_traffic(&pair, |progress| {
            progress();
            for (host, rail) in [(0, 1), (1, 0), (1, 2)] {
                hosts[host].mend(rail);
                await_traffic(&hosts[host], rail);
            }
        });
    });
}

#[test]
fn rails_that_are_added_later_can_replace_all_the_first_ones() {
    in_lab(|lab| {
        let (pair, mut hosts) = Pair::on_new_hosts(lab, Layout::Isolated, &[400], &[400]);
        under_traffic(&pair, |progress| {
            progress();
            for (host, number) in hosts.iter_mut().zip(1..) {
                host.add_rail(1, [10, 77, 1, number].into(), 24);
            }
            await_traffic(&hosts[0], 1);
            hosts[1].shell("ip address flush dev rail0");
            progress();
        });
    });
}

#[test]
fn a_single_rail_is_redialled_until_the_deadline() {
    in_lab(|lab| {
        let (pair, [near, far]) = Pair::on_new_hosts(lab, Layout::Plain, &[1000], &[1000]);
        under_traffic(&pair, |progress| {
            for (host, cut) in [(&near, Cut::Carrier), (&far, Cut::Silent)] {
                progress();
                host.cut(0, cut);
                sleep(millis(400));
                host.mend(0);
            }
            progress();
        });
        far.cut(0, Cut::Silent);
        let kinds = [ErrorKind::TimedOut, ErrorKind::Unreachable];
        fails_with(&kinds, promptly(|| outcome(pair.peer.with_timeout(millis(500)).ping())));
        far.mend(0);
        promptly(|| pair.assert_works());
    });
}

/// Cuts the rails in turn in every way. One-way cuts lose the acknowledgements of what was applied.
fn cut_in_turn(hosts: &[Host; 2], cuts: usize, hold: u64) {
    for (turn, cut) in Cut::ALL.into_iter().cycle().take(cuts).enumerate() {
        let (host, rail) = (&hosts[turn / 4 % 2], turn % hosts[0].rails());
        host.cut(rail, cut);
        sleep(millis(hold));
        host.mend(rail);
    }
}

#[test]
fn atomics_signals_and_notifications_happen_once_across_failover() {
    in_lab(|lab| {
        let (pair, hosts) = Pair::on_new_hosts(lab, Layout::Routed, &[400; 3], &[400; 3]);
        let ((local, far), words) = (pair.buffers(Memory::Caller, MIB), pair.remote.words(Memory::Memfd, 2));
        let (peer, counters) = (&pair.peer, &words.descriptor);
        let mut bulk = Direction::Write.repeated(&local, &far, 1);
        bulk.set_signal(counters, 8, Atomic::Add(1u64)).unwrap();
        // The target checks each round's data as its notification arrives, and answers so that the next may start.
        let checker = pair.remote.start((far.index, pair.engine.card().to_bytes()), |site, (index, card)| {
            let (back, mut rounds, mut lone) = (site.meet(&card), 0u64, 0u64);
            loop {
                match site.engine().wait_notification(3 * SOON).unwrap().unwrap().message.split_first() {
                    Some((b'r', number)) => {
                        rounds += 1;
                        assert_eq!(number, rounds.to_le_bytes());
                        site.buffers[index].assert_holds(rounds);
                        drop(back.notify(number).unwrap());
                    }
                    Some((_, number)) => {
                        assert_eq!(number, lone.to_le_bytes());
                        lone += 1;
                    }
                    None => return (rounds, lone),
                }
            }
        });
        let tagged = |tag, number: u64| [&[tag], &number.to_le_bytes()[..]].concat();
        let repost = |round| {
            local.fill(round);
            bulk.set_notification(Some(&tagged(b'r', round))).unwrap();
            done(peer.submit(&bulk));
            assert_eq!(next_notification(&pair.engine).message, round.to_le_bytes());
        };
        let burst = |round: u64| {
            let numbers = (round - 1) * 8..round * 8;
            let notes: Vec<_> = numbers.clone().map(|number| peer.notify(&tagged(b'n', number))).collect();
            let adds: Vec<_> = numbers.clone().map(|_| peer.atomic(counters, 0, Atomic::Add(1u64))).collect();
            let mut earlier: Vec<u64> = adds.into_iter().map(done).collect();
            earlier.sort_unstable();
            assert_eq!(earlier, numbers.collect::<Vec<_>>());
            notes.into_iter().for_each(done);
        };
        let mut bursts = 0;
        let rounds = repeat_during(repost, || bursts = repeat_during(burst, || cut_in_turn(&hosts, 24, 200)));
        done(peer.notify(b""));
        assert_eq!(checker.wait(), (rounds, 8 * bursts));
        assert_eq!([words.word(0), words.word(8)], [8 * bursts, rounds]);
        assert!(lane_total(peer, |lane| lane.failures) >= 4, "the cuts caused no failover");
    });
}

#[test]
fn a_write_stalled_on_a_cut_rail_does_not_land_after_its_retry() {
    in_lab(|lab| {
        let (pair, [near, _far]) = Pair::on_new_hosts(lab, Layout::Isolated, &[400; 2], &[400; 2]);
        let (local, far) = pair.buffers(Memory::Caller, 4 * MIB);
        for (rail, seed) in [(0, 10), (1, 20)] {
            let (peer, target) = (&pair.peer, &far.descriptor);
            repeat_during(|round| Pair::round_trip(peer, &local, target, round), || await_traffic(&near, rail));
            near.cut(rail, Cut::Outbound);
            local.fill(seed);
            done(Direction::Write.start(peer, &local, &far));
            far.assert_holds(seed);
            far.fill(seed + 1);
            near.mend(rail);
            // Long enough for TCP to resend what the old lane held.
            sleep(millis(800));
            far.assert_holds(seed + 1);
        }
    });
}

#[test]
fn a_flapping_rail_costs_a_bounded_number_of_dials_and_leaks_nothing() {
    in_lab(|lab| {
        let (pair, hosts) = Pair::on_new_hosts(lab, Layout::Isolated, &[1000; 2], &[1000; 2]);
        under_traffic(&pair, |progress| {
            progress();
            let before = [Usage::of_this_process(), pair.remote.usage()];
            let (dials, start) = (lane_total(&pair.peer, |lane| lane.dials), std::time::Instant::now());
            for (flap, cut) in Cut::ALL.into_iter().cycle().take(60).enumerate() {
                hosts[flap / 4 % 2].cut(1, cut);
                sleep(millis(flap as u64 % 7 * 20));
                hosts[flap / 4 % 2].mend(1);
            }
            let dials = lane_total(&pair.peer, |lane| lane.dials) - dials;
            assert!(dials < 50 * (start.elapsed().as_secs() + 1), "{dials} dials in {:?}", start.elapsed());
            await_traffic(&hosts[0], 1);
            eventually("memory and descriptors return", || {
                is_flat(before[0], Usage::of_this_process()) && is_flat(before[1], pair.remote.usage())
            });
        });
    });
}

/// Lanes lost while `disturb` runs six times beside traffic, and the number of lanes.
fn lanes_lost_to(lab: &mut Lab, disturb: fn(&Pair)) -> (u64, u64) {
    let (pair, _hosts) = Pair::on_new_hosts(lab, Layout::Routed, &[400; 4], &[400; 4]);
    under_traffic(&pair, |progress| {
        for _ in 0..6 {
            progress();
            disturb(&pair);
        }
    });
    (lane_total(&pair.peer, |lane| lane.failures), lane_total(&pair.peer, |lane| lane.up as u64))
}

#[test]
fn a_paused_peer_is_not_a_dead_rail() {
    in_lab(|lab| {
        let (lost, lanes) = lanes_lost_to(lab, |pair| {
            pair.remote.pause();
            sleep(millis(400));
            pair.remote.resume();
        });
        assert!(lost <= lanes, "six pauses cost {lost} lanes, of {lanes}");
    });
}

#[test]
fn an_engine_that_was_itself_paused_does_not_blame_its_lanes() {
    in_lab(|lab| {
        let hosts = [(); 2].map(|()| lab.host(Layout::Routed, &[400; 4]));
        let [initiator, target] = hosts.each_ref().map(Remote::on);
        let (local, far) = (initiator.buffer(Memory::Caller, 4 * MIB, 1), target.buffer(Memory::Caller, 4 * MIB, 2));
        initiator.call((target.card.to_bytes(), local.index, far.to_bytes()), |site, (card, local, far)| {
            let (peer, far) = (site.meet(&card), polyrail::RemoteRegion::from_bytes(&far).unwrap());
            site.transfers.push(peer.submit(&Direction::Write.repeated(&site.buffers[local], &far, 50)).unwrap());
        });
        for _ in 0..6 {
            sleep(millis(100));
            initiator.pause();
            sleep(millis(200));
            initiator.resume();
        }
        let (lost, lanes) = initiator.call((), |site, ()| {
            site.transfers[0].wait().unwrap();
            (lane_total(&site.peers[0], |lane| lane.failures), lane_total(&site.peers[0], |lane| lane.up as u64))
        });
        far.assert_holds(1);
        assert!(lost <= lanes, "six pauses cost {lost} lanes, of {lanes}");
    });
}

#[test]
fn a_busy_processor_is_not_a_dead_rail() {
    in_lab(|lab| {
        let (lost, lanes) = lanes_lost_to(lab, |_| {
            let end = std::time::Instant::now() + millis(300);
            let spin = || std::iter::repeat_with(std::time::Instant::now).find(|&now| now > end);
            let hogs = 4 * thread::available_parallelism().unwrap().get();
            thread::scope(|scope| (0..hogs).for_each(|_| drop(scope.spawn(spin))));
        });
        assert!(lost <= lanes, "six busy spells cost {lost} lanes, of {lanes}");
    });
}
