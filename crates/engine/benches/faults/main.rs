//! Times the engine under faults, on shaped hosts. Needs root.
//!
//! `cargo bench -p polyrail --bench faults -- [PART...]` runs the named parts, or all of them.

mod cuts;
mod idle;
mod sharing;
#[path = "../../tests/promises/support/mod.rs"]
#[allow(dead_code, unused_imports)]
mod support;

use polyrail_lab::{Lab, in_lab};

type Part = (&'static str, fn(&mut Lab));

const PARTS: [Part; 9] = [
    ("carrier", |lab| cuts::measure(lab, polyrail_lab::Cut::Carrier)),
    ("silent", |lab| cuts::measure(lab, polyrail_lab::Cut::Silent)),
    ("inbound", |lab| cuts::measure(lab, polyrail_lab::Cut::Inbound)),
    ("outbound", |lab| cuts::measure(lab, polyrail_lab::Cut::Outbound)),
    ("dead-peer", sharing::dead_peer),
    ("rates", sharing::changing_rates),
    ("latency", sharing::latency_beside_bulk),
    ("waiters", idle::waiters),
    ("idle", idle::hundred_peers),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("there is no part {unknown:?}; the parts are {}", names.join(", "));
        std::process::exit(2);
    }
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if std::env::args().any(|word| word == "--bench") {
        let chosen = |(name, _): &Part| wanted.is_empty() || wanted.iter().any(|word| word == name);
        PARTS.into_iter().filter(chosen).for_each(|(_, part)| in_lab(part));
    }
}

/// The value that `fraction` of `samples` do not exceed.
fn quantile<T: Ord + Copy>(samples: &[T], fraction: f64) -> T {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
}
