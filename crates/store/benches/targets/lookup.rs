//! How long lookups take in a full pool, idle and while another client's puts evict.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use polyrail_store::Store;

use crate::cluster::{VALUE_BYTES, connect, fill, holders, key};
use crate::servers::Recipe;

const KEYS: usize = 10_000_000;
/// The keys that are looked up, which keeps them from eviction.
const HOT: usize = 100_000;
const SIZES: [usize; 3] = [1, 256, 20_000];
/// Evictions a second. With blocks of 1 MiB, the lower is 10 GB/s of puts.
const RATES: [usize; 2] = [10_000, 50_000];
const PUT_BATCH: usize = 16;
const ROUNDS: usize = 4;
const SPELL: Duration = Duration::from_secs(1);

pub fn run() -> bool {
    let recipe = Recipe::in_memory();
    let _master = recipe.start();
    let _holders = holders(&recipe.address, KEYS * VALUE_BYTES);
    let (reader, writer) = (connect(&recipe.address), connect(&recipe.address));
    fill(&writer, 0..KEYS + HOT);
    let (hot, mut next) = ((KEYS..KEYS + HOT).map(key).collect::<Vec<_>>(), 2 * KEYS);

    println!("lookups among {KEYS} keys, while batches of {PUT_BATCH} puts evict (target: p99 within twice idle)");
    println!("  keys a lookup  evictions/s    lookups     p50 us     p99 us  p99/idle");
    let mut is_met = true;
    for size in SIZES {
        let mut cases = [0, RATES[0], RATES[1]].map(|rate| (rate, Vec::new(), 0));
        // In turns, so that a change in the machine's speed falls on all alike.
        for round in 0..ROUNDS * cases.len() {
            let (rate, times, evictions) = &mut cases[round % cases.len()];
            let (is_over, before) = (AtomicBool::new(false), reader.status().unwrap().evictions);
            thread::scope(|scope| {
                scope.spawn(|| put_steadily(&writer, &mut next, *rate, &is_over));
                look_up(&reader, &hot, size, times);
                is_over.store(true, Ordering::Relaxed);
            });
            *evictions += reader.status().unwrap().evictions - before;
        }
        let mut idle = None;
        for (_, mut times, evictions) in cases {
            times.sort_unstable();
            let [median, tail] = [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6);
            let ratio = tail / *idle.get_or_insert(tail);
            let reached = evictions as f64 / (ROUNDS as f64 * SPELL.as_secs_f64());
            println!("  {size:>13} {reached:>12.0} {:>10} {median:>10.0} {tail:>10.0} {ratio:>9.2}", times.len());
            is_met &= ratio <= 2.0;
        }
    }
    is_met
}

fn look_up(store: &Store, hot: &[String], size: usize, times: &mut Vec<Duration>) {
    let start = Instant::now();
    for keys in hot.chunks_exact(size).cycle().skip(times.len() % (hot.len() / size)) {
        let asked = Instant::now();
        let found = store.exists_many(keys);
        times.push(asked.elapsed());
        assert!(found.into_iter().all(|found| found == Ok(true)));
        if start.elapsed() >= SPELL {
            break;
        }
    }
}

fn put_steadily(store: &Store, next: &mut usize, rate: usize, is_over: &AtomicBool) {
    let mut due = Instant::now();
    while rate > 0 && !is_over.load(Ordering::Relaxed) {
        fill(store, *next..*next + PUT_BATCH);
        *next += PUT_BATCH;
        due += Duration::from_secs_f64(PUT_BATCH as f64 / rate as f64);
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
}
