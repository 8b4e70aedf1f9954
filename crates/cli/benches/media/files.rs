//! `Engine::copy` against one thread's `pread` and `pwrite` of the same ranges, in the page cache.

use std::os::unix::fs::FileExt;

use polyrail::{Batch, Engine, Rights};

use crate::{medians, rate, share};

const POOL: usize = 256 << 20;
const BATCH: usize = 8 << 20;
const ROUNDS: usize = 7;

pub fn run() {
    println!("| Range | `pwrite`, GB/s | To the file | `pread` | From the file |\n|---|---|---|---|---|");
    for (name, size) in [("4 KiB", 4 << 10), ("1 MiB", 1 << 20)] {
        let [pwrite, write, pread, read] = measure(size);
        println!("| {name} | {pwrite:.2} | {} | {pread:.2} | {} |", share(write, pwrite), share(read, pread));
    }
}

fn measure(size: usize) -> [f64; 4] {
    // Odd leaps visit each slot once, in an order that lets no two ranges merge.
    let slots = POOL / size;
    let ranges: Vec<_> = (0..slots).map(|slot| [40_503, 27_145].map(|leap| slot * leap % slots * size)).collect();

    let engine = Engine::builder().dial_only().listen("127.0.0.1").start().unwrap();
    let file = tempfile::tempfile().unwrap();
    let stored = engine.register_file(&file, 0..POOL as u64, Rights::None).unwrap();
    let pattern: Vec<_> = (0..POOL as u64 / 8).flat_map(u64::to_le_bytes).collect();
    let mut plain = pattern.clone();
    let memory = engine.register(pattern.clone(), Rights::None).unwrap();
    let [writes, reads] = [Batch::write, Batch::read].map(|new| {
        let (far, mut batches) = (stored.copy_descriptor(), Vec::new());
        for part in ranges.chunks(BATCH / size) {
            let mut batch = new();
            part.iter().for_each(|&[at, offset]| batch.push(&memory, at, &far, offset as u64, size).unwrap());
            batches.push(batch);
        }
        batches
    });
    let copy = |batches: &[Batch]| batches.iter().for_each(|batch| engine.copy(batch).unwrap().wait().unwrap());

    // What the engine wrote must come back by `pread`, and by the engine.
    copy(&writes);
    plain.fill(0);
    memory.write_from(0, &plain).unwrap();
    copy(&reads);

    let figures = medians(ROUNDS, || {
        let pread = rate(POOL, || {
            for &[at, offset] in &ranges {
                file.read_exact_at(&mut plain[at..at + size], offset as u64).unwrap();
            }
        });
        let read = rate(POOL, || copy(&reads));
        let pwrite = rate(POOL, || {
            for &[at, offset] in &ranges {
                file.write_all_at(&plain[at..at + size], offset as u64).unwrap();
            }
        });
        [pwrite, rate(POOL, || copy(&writes)), pread, read]
    });
    assert!(plain == pattern && memory.into_vec().unwrap() == pattern, "the bytes changed on their way");
    figures
}
