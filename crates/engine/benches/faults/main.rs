//! Times the engine under faults, on shaped hosts. Needs root.
//!
//! `cargo bench -p polyrail --bench faults -- [PART...]` runs the named parts, or all of them.

mod cuts;
mod idle;
mod sharing;
#[path = "../../tests/promises/support/mod.rs"]
#[allow(dead_code, unused_imports)]
mod support;

use support::{Part, run_parts};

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
    run_parts(&PARTS);
}
