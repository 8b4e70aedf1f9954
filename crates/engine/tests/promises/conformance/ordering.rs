//! Flush, ordered batches, trailers and the limit on active transfers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use polyrail::limits::MAX_ACTIVE_TRANSFERS;
use polyrail::{Atomic, Batch, Effect, ErrorKind};
use polyrail_lab::eventually;

use crate::support::*;

pub fn a_flush_ends_after_everything_before_it(rail: Rail) {
    let pair = rail.pair();
    done(pair.peer.flush());
    for memory in Memory::ALL {
        let (local, far) = pair.buffers(memory, 8 * MIB);
        let write = |part: usize| pair.peer.write(&local, part * MIB, &far, (part * MIB) as u64, MIB).unwrap();
        let writes: Vec<_> = (0..8).map(write).collect();
        done(pair.peer.flush());
        assert!(writes.iter().all(|write| matches!(write.test(), Some(Ok(())))));
        far.assert_holds(1);
    }
}

pub fn an_ordered_write_lands_after_earlier_ones_and_holds_back_later_ones(rail: Rail) {
    let pair = rail.pair();
    let len = 6 * MIB;
    for memory in Memory::ALL {
        let (bulk, far) = pair.buffers(memory, len);
        let patch = Buffer::new(&pair.engine, memory, 16, 0);
        let mut ordered = Batch::write();
        ordered.push(&patch, 0, &far, len as u64 - 16, 8).unwrap();
        ordered.set_ordered(true);
        for seed in (10..26).step_by(2).take(scaled(8)) {
            bulk.fill(seed);
            patch.fill(seed + 1);
            // Left to themselves, the small writes would overtake the large one.
            drop(Direction::Write.start(&pair.peer, &bulk, &far).unwrap());
            drop(pair.peer.submit(&ordered).unwrap());
            drop(pair.peer.write(&patch, 8, &far, len as u64 - 8, 8).unwrap());
            done(pair.peer.flush());
            far.assert_pieces(seed, &[Piece { at: len - 16, seed: seed + 1, from: 0, len: 16 }]);
        }
    }
}

/// A writer keeps counting up in the source, first in the word that the trailer reads and then in all the others.
pub fn a_trailer_is_never_older_than_the_bytes_before_it(rail: Rail) {
    let (pair, writer) = (rail.pair(), rail.setup().start());
    for words in [1, 1500, 40_000] {
        let (local, far) = pair.buffers(Memory::Caller, 8 * words + 8);
        let (peer, counts) =
            (writer.meet(&pair.remote.card).unwrap(), Buffer::new(&writer, Memory::Memfd, local.len(), 0));
        let count = |round: u64| {
            // All of a word's bytes are alike, so that a torn one still shows its age.
            counts.write_from(0, &vec![round.min(255) as u8; counts.len()]).unwrap();
            done(peer.write(&counts, 0, &far, 0, 8));
            done(peer.write(&counts, 8, &far, 8, 8 * words));
        };
        let (mut read, mut landed) = (Batch::read(), vec![0; local.len()]);
        read.push_trailing(&local, 0, &far, 0, 8).unwrap();
        read.push(&local, 8, &far, 8, 8 * words).unwrap();
        count(0);
        repeat_during(count, || {
            while usize::from(landed[0]) < scaled(60) {
                done(pair.peer.submit(&read));
                local.read_into(0, &mut landed).unwrap();
                assert!(landed[..8].iter().min() >= landed[8..].iter().max());
            }
        });
    }
}

pub fn a_failure_stops_ordered_writes_until_a_flush_reports_it(rail: Rail) {
    let pair = rail.pair();
    let (local, far) = pair.buffers(Memory::Caller, KIB);
    let gone = pair.remote.buffer(Memory::Caller, KIB, 3);
    gone.revoke();
    let mut ordered = Direction::Write.repeated(&local, &far, 1);
    ordered.set_ordered(true);
    drop(Direction::Write.start(&pair.peer, &local, &gone).unwrap());
    assert_eq!(fails(ErrorKind::EarlierFailed, outcome(pair.peer.submit(&ordered))).effect(), Effect::Untouched);
    far.assert_holds(2);
    fails(ErrorKind::EarlierFailed, outcome(pair.peer.flush()));
    done(pair.peer.flush());
    done(pair.peer.submit(&ordered));
    far.assert_holds(1);
}

pub fn too_many_active_transfers_slow_the_caller_and_fail_none(rail: Rail) {
    let pair = rail.pair();
    let counter = pair.remote.words(Memory::Memfd, 1);
    let (total, submitted) = (MAX_ACTIVE_TRANSFERS + 100, AtomicUsize::new(0));
    let (peer, (local, far)) = (&pair.peer, pair.buffers(Memory::Caller, 8));
    let mut counted_write = Direction::Write.repeated(&local, &far, 1);
    counted_write.set_signal(&counter, 0, Atomic::Add(1u64)).unwrap();
    pair.remote.pause();
    let while_paused = thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..total {
                drop(peer.submit(&counted_write).unwrap());
                submitted.fetch_add(1, Ordering::Relaxed);
            }
        });
        eventually("the limit is reached", || submitted.load(Ordering::Relaxed) >= MAX_ACTIVE_TRANSFERS);
        thread::sleep(millis(100));
        let count = submitted.load(Ordering::Relaxed);
        pair.remote.resume();
        count
    });
    assert_eq!(while_paused, MAX_ACTIVE_TRANSFERS);
    done(peer.flush());
    assert_eq!(counter.word(0), total as u64);
    far.assert_holds(1);
}
