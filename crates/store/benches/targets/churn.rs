//! How full the pool stays, and whether any put fails, as objects of very different sizes evict each other.

use std::thread;

use fastrand::Rng;
use polyrail::Rights;
use polyrail_store::{ErrorKind, Put, PutOptions, Source, Store};

use crate::cluster::{connect, holders};
use crate::servers::Recipe;
use crate::values::value;

const POOL: usize = 1 << 30;
const TURNOVERS: usize = 10;
const SMALLEST: usize = 4 << 10;
const LARGEST: usize = 12 << 20;

type Sizes = fn(&mut Rng) -> usize;

#[derive(Default)]
struct Tally {
    puts: usize,
    failed: usize,
    /// The part of the pool that finished objects fill, after each put since the first eviction.
    fills: Vec<f64>,
}

pub fn run() -> bool {
    let mixes: [(&str, Sizes); 2] = [
        ("log-uniform", |random| (SMALLEST as f64 * ((LARGEST / SMALLEST) as f64).powf(random.f64())) as usize),
        ("91% 4-8 KiB, 9% 10-12 MiB", |random| match random.u8(..100) {
            ..91 => random.usize(SMALLEST..=2 * SMALLEST),
            _ => random.usize(10 << 20..=LARGEST),
        }),
    ];
    println!("{TURNOVERS} GiB of puts from 4 KiB to 12 MiB through a pool of 1 GiB (target: 95% full, and none fails)");
    println!("  {:<26} writers    puts  failed  least full  mean  pieces an object", "sizes");
    let mut is_met = true;
    for ((name, sizes), writers) in mixes.into_iter().flat_map(|mix| [(mix, 1), (mix, 2)]) {
        let recipe = Recipe::in_memory();
        let _master = recipe.start();
        let (_holders, store) = (holders(&recipe.address, POOL), &connect(&recipe.address));
        let tallies: Vec<_> = thread::scope(|scope| {
            let start = |writer| scope.spawn(move || churn(store, writer, sizes, TURNOVERS * POOL / writers));
            (0..writers).map(start).collect::<Vec<_>>().into_iter().map(|writer| writer.join().unwrap()).collect()
        });
        let (puts, failed) = tallies.iter().fold((0, 0), |sum, tally| (sum.0 + tally.puts, sum.1 + tally.failed));
        let fills: Vec<_> = tallies.into_iter().flat_map(|tally| tally.fills).collect();
        let (least, mean) =
            (fills.iter().copied().fold(100.0, f64::min), fills.iter().sum::<f64>() / fills.len() as f64);
        let status = store.status().unwrap();
        let pieces = status.pieces as f64 / status.objects as f64;
        println!("  {name:<26} {writers:>7} {puts:>7} {failed:>7} {least:>10.1}% {mean:>4.1}% {pieces:>17.2}");
        is_met &= failed == 0 && least >= 95.0 && !fills.is_empty();
    }
    is_met
}

/// Reads some of what it has put, so that objects do not go in the order they came.
fn churn(store: &Store, writer: usize, sizes: Sizes, mut bytes: usize) -> Tally {
    let noise = value("noise", writer as u64, 2 * LARGEST);
    let source = store.engine().register(noise.clone(), Rights::None).unwrap();
    let (mut random, mut tally, mut history) = (Rng::with_seed(writer as u64), Tally::default(), Vec::new());
    while bytes > 0 {
        let (key, offset, len) = (format!("{writer}/{}", tally.puts), random.usize(..LARGEST), sizes(&mut random));
        let put = Put::new(&key, [Source::Region { region: &source, offset, len }]);
        tally.failed += usize::from(store.put_many(&[put], &PutOptions::default())[0].is_err());
        (tally.puts, bytes) = (tally.puts + 1, bytes.saturating_sub(len));
        history.push((key, offset + len - SMALLEST, len - SMALLEST));

        let status = store.status().unwrap();
        if status.evictions > 0 {
            tally.fills.push(100.0 * (status.used - status.reserved) as f64 / status.capacity as f64);
        }
        let (key, source_at, object_at) = &history[random.usize(history.len().saturating_sub(2000)..history.len())];
        match store.get_range(key, *object_at as u64, SMALLEST) {
            Ok(tail) => assert!(tail == noise[*source_at..][..SMALLEST], "{key} has the wrong bytes"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::NotFound, "{error}"),
        }
    }
    tally
}
