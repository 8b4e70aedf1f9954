//! The speed of memory transfers while the same peer keeps writing to a file that hangs, against their speed alone.
//!
//! `cargo bench -p polyrail --bench hung_disk` runs two engines in one process, on loopback.

#[path = "../tests/promises/support/hung_disk.rs"]
#[allow(dead_code)]
mod hung_disk;
#[path = "../tests/promises/support/mod.rs"]
#[allow(dead_code, unused_imports)]
mod support;

use std::time::{Duration, Instant};

use hung_disk::HungDisk;
use polyrail::Rights;
use support::{Direction, MIB, Rail, done, new_file, quantile};

const LEN: usize = 16 * MIB;
const ROUNDS: usize = 3;
/// Each measurement with the disk hung includes the wait before the target gives up on it.
const MEASURED_FOR: Duration = Duration::from_secs(5);

fn main() {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if std::env::args().any(|word| word == "--bench") {
        measure(Rail::TCP);
        measure(Rail::HOST);
    }
}

fn measure(rail: Rail) {
    let (near, far) = (rail.setup().start(), rail.setup().start());
    let peer = near.meet(&far.card()).unwrap();
    let [local, memory] = [&near, &far].map(|engine| engine.allocate(LEN, Rights::ReadWrite).unwrap());
    let bytes_moved = || {
        let started = Instant::now();
        let mut bytes = 0;
        while started.elapsed() < MEASURED_FOR {
            done(Direction::Write.start(&peer, &local, &memory.descriptor()));
            bytes += LEN;
        }
        bytes
    };
    let (mut alone, mut beside) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        alone.push(bytes_moved());
        let file = new_file(LEN);
        let region = far.register_file(&file, 0..LEN as u64, Rights::ReadWrite).unwrap();
        let disk = HungDisk::under(&file);
        let stalled = Direction::Write.start(&peer, &local, &region.descriptor());
        beside.push(bytes_moved());
        assert!(disk.caught() > 0);
        drop(disk);
        done(stalled);
    }
    let [alone, beside] = [alone, beside].map(|bytes| quantile(&bytes, 0.5) as f64 / MEASURED_FOR.as_secs_f64() / 1e9);
    let (transport, percent) = (rail.transport, 100.0 * beside / alone);
    println!("{transport}: {alone:.2} GB/s alone, {beside:.2} GB/s beside a hung file: {percent:.0}%");
}
