//! A failover, a fall-back and a recovery each log one line, and failovers are counted.

use std::thread::sleep;

use polyrail::internal::Endpoint;
use polyrail_lab::{Cut, Layout, Log, Metrics, alone, eventually, forbid_system_calls, in_lab};

use super::failover::{await_traffic, under_traffic};
use crate::support::*;

#[test]
fn a_cut_rail_logs_one_line_and_another_when_it_is_back() {
    in_lab(|lab| {
        let (log, hosts) = (Log::capture(), [&[400; 2][..], &[800]].map(|rates| lab.host(Layout::Routed, rates)));
        hosts[0].enter();
        let pair = Pair::join(&Setup::on(&hosts[0]).watched("127.0.0.1:0"), Remote::on(&hosts[1]));
        let [failed, mended] = ["failed", "works again"].map(|words| {
            move || {
                log.lines("WARN the tcp lane from rail1 ")
                    .into_iter()
                    .filter(|line| line.contains(words))
                    .collect::<Vec<_>>()
            }
        });
        under_traffic(&pair, |progress| {
            for (cut, why) in [(Cut::Silent, "it fell silent"), (Cut::Carrier, "one of its rails went down")] {
                await_traffic(&hosts[0], 1);
                // A busy machine may have taken a lane for dead by mistake, which is a failover too.
                eventually("all is well", || failed().len() == mended().len());
                let before = failed().len();
                hosts[0].cut(1, cut);
                progress();
                // Long enough for every lane on it to fail, and to be dialled in vain.
                sleep(millis(1500));
                assert_eq!([failed().len(), mended().len()], [before + 1, before], "{:#?}", log.lines(""));
                assert_names(&failed()[before], why);
                hosts[0].mend(1);
                await_traffic(&hosts[0], 1);
                eventually("each failure has its recovery", || failed().len() == mended().len());
            }
        });
        let metrics = Metrics::at(Endpoint::of(&pair.engine).unwrap().address());
        assert_eq!(metrics.sum("failovers_total", "rail=rail1"), failed().len() as u64);
        assert!(metrics.sum("retries_total", "rail=rail1") > 0);
    });
}

#[test]
fn a_healthy_pair_logs_nothing_and_a_peer_that_exits_is_no_warning() {
    alone(|| {
        let (log, pair) = (Log::capture(), Rail::TCP.pair());
        pair.assert_works();
        assert_eq!(log.lines(""), [""; 0]);
        drop(pair.remote);
        outcome(pair.peer.ping()).unwrap_err();
        log.assert_has(1, "");
        log.assert_has(1, "INFO the tcp lane from lo");
    });
}

#[test]
fn falling_back_to_the_shared_ring_logs_one_line_for_all_lanes() {
    alone(|| {
        let (log, rail) = (Log::capture(), Rail::CONFINED_HOST.confine());
        [rail.pair(), rail.pair()].iter().for_each(Pair::assert_works);
        log.assert_has(1, "");
        log.assert_has(1, "falls back to its shared ring, since process_vm_readv failed");
    });
}

#[test]
fn tcp_copies_where_it_may_not_splice_and_says_so_once() {
    fn without(forbidden: libc::c_long, why: &str) {
        let (log, pair) = (Log::capture(), Rail::TCP.pair());
        forbid_system_calls(&[forbidden]);
        let (local, far) = pair.buffers(Memory::Caller, 8 * MIB);
        (0..4).for_each(|round| Pair::round_trip(&pair.peer, &local, &far, round));
        log.assert_has(1, "");
        log.assert_has(1, &format!("INFO TCP copies what it sends whenever it cannot splice, since {why}"));
    }
    alone(|| without(libc::SYS_pipe2, "making a pipe"));
    alone(|| without(libc::SYS_vmsplice, "vmsplice failed"));
    alone(|| without(libc::SYS_splice, "splice failed"));
}
