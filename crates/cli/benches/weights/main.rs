//! For `scripts/compare`: 256 MiB to many hosts, over links that are shaped both ways. It needs root.
//!
//! Arguments choose among `pull`, `fetch`, `reshard`, `tmpfs`, `resume`, `unshaped` and `gloo`. The last runs only if
//! `TORCH_PYTHON` names an interpreter that has torch. Every receiver's bytes are compared with the source's.
//! `--half` halves both the size and the rates, for a machine whose cores cannot stand in for seventeen.

mod files;
mod gloo;
#[path = "../../../weights/tests/common/ranks.rs"]
mod ranks;
mod tensors;
mod unshaped;

use std::time::Duration;

use polyrail_lab::{Host, Lab, Layout};

const RECEIVERS: usize = 16;
const ROUNDS: usize = 3;

fn divisor() -> u32 {
    if std::env::args().any(|word| word == "--half") { 2 } else { 1 }
}

fn bytes() -> u64 {
    (256 << 20) / u64::from(divisor())
}

fn mbits() -> u32 {
    200 / divisor()
}

/// Hosts on one switch. The source has one usual link.
struct Fleet {
    source: Host,
    receivers: Vec<Host>,
    _lab: Lab,
}

impl Fleet {
    fn new(count: usize, rails: impl Fn(usize) -> Vec<u32>) -> Fleet {
        let mut lab = Lab::new().expect("the benchmark needs root");
        let source = lab.host(Layout::Routed, &[mbits()]);
        let receivers = (0..count).map(|index| lab.host(Layout::Routed, &rails(index))).collect();
        Fleet { source, receivers, _lab: lab }
    }
}

/// What happens to one receiver, whose own time does not count.
#[derive(Clone, Copy)]
enum Trouble {
    None,
    /// Its link has half the rate, until the others have finished.
    Slow(usize),
    Killed(usize, Duration),
}

impl Trouble {
    fn concerns(self, receiver: usize) -> bool {
        matches!(self, Trouble::Slow(index) | Trouble::Killed(index, _) if index == receiver)
    }

    fn has_killed(self, receiver: usize) -> bool {
        matches!(self, Trouble::Killed(index, _) if index == receiver)
    }
}

/// The time of the last receiver, and the bytes on the source's link meanwhile, both ways, over those of one copy.
struct Measured {
    seconds: f64,
    source_copies: f64,
}

fn row(case: &str, seconds: f64, result: String) {
    println!("{case:<52} {seconds:>6.2} s   {result}");
}

/// What is tried with sixteen receivers: a name, each receiver's links, and the trouble.
type Case = (&'static str, fn(usize) -> Vec<u32>, Trouble);

fn one_link(_receiver: usize) -> Vec<u32> {
    vec![mbits()]
}

fn every_other_has_two(receiver: usize) -> Vec<u32> {
    if receiver.is_multiple_of(2) { vec![mbits() / 2; 2] } else { vec![mbits()] }
}

/// For each case, the round with the median time. Seventeen hosts keep a small machine so busy that single runs differ
/// by more than the cases do.
fn medians(cases: &[Case], run: fn(&Fleet, Trouble) -> Measured) -> Vec<Measured> {
    let mut results: Vec<Vec<Measured>> = cases.iter().map(|_| Vec::new()).collect();
    for _ in 0..ROUNDS {
        for (&(_, rails, trouble), results) in cases.iter().zip(&mut results) {
            let fleet = Fleet::new(RECEIVERS, rails);
            if let Trouble::Slow(index) = trouble {
                fleet.receivers[index].shape(0, mbits() / 2);
            }
            results.push(run(&fleet, trouble));
        }
    }
    let median = |mut rounds: Vec<Measured>| {
        rounds.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        rounds.swap_remove(ROUNDS / 2)
    };
    results.into_iter().map(median).collect()
}

fn broadcasts(way: &str, run: fn(&Fleet, Trouble) -> Measured) {
    let one = run(&Fleet::new(1, one_link), Trouble::None);
    row(&format!("{way}: one receiver"), one.seconds, format!("the source's link carried {:.3}", one.source_copies));
    let unequal = run(&Fleet::new(1, |_| vec![mbits() * 19 / 20, mbits() / 20]), Trouble::None);
    let case = format!("{way}: one with links of 95% and 5% of the rate");
    row(&case, unequal.seconds, format!("{:.3} times one", unequal.seconds / one.seconds));

    let halfway = Duration::from_secs_f64(one.seconds / 2.0);
    let cases: [Case; 5] = [
        ("", one_link, Trouble::None),
        ("the others, with the first at half rate", one_link, Trouble::Slow(0)),
        ("the others, with the ninth at half rate", one_link, Trouble::Slow(RECEIVERS / 2)),
        ("a relay killed halfway", one_link, Trouble::Killed(RECEIVERS / 2, halfway)),
        ("every other has two links of half the rate", every_other_has_two, Trouble::None),
    ];
    let results = medians(&cases, run);
    let all = &results[0];
    let result =
        format!("{:.3} times one; the source's link carried {:.3}", all.seconds / one.seconds, all.source_copies);
    row(&format!("{way}: {RECEIVERS} receivers"), all.seconds, result);
    for ((case, ..), it) in cases.iter().zip(&results).skip(1) {
        let (ratio, more) = (it.seconds / all.seconds, it.seconds - all.seconds);
        row(&format!("{way}: {case}"), it.seconds, format!("{ratio:.3} times that, or {more:+.2} s"));
    }
}

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let cases: [(&str, fn()); 7] = [
        ("pull", || broadcasts("pull", files::broadcast)),
        ("fetch", || broadcasts("fetch", tensors::broadcast)),
        ("reshard", tensors::reshard),
        ("tmpfs", files::tmpfs),
        ("resume", files::resume),
        ("unshaped", unshaped::run),
        ("gloo", gloo::run),
    ];
    if let Some(unknown) = chosen.iter().find(|word| cases.iter().all(|(name, _)| name != word)) {
        panic!("there is no case named {unknown}");
    }
    cases
        .iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name))
        .for_each(|(_, run)| run());
}
