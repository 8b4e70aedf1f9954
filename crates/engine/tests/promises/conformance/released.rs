//! Registered pages that their owner has released or protected.

use polyrail::{Atomic, ErrorKind, Rights};

use crate::support::*;

const LEN: usize = 8 * MIB;
const SIZES: [usize; 7] = [1, 64, 4 * KIB, 5 * KIB, 60 * KIB, 300 * KIB, 3 * MIB];

pub fn requests_for_released_pages_fail_at_every_size_and_spare_the_target(rail: Rail) {
    if rail.is_verbs() {
        // The device serves large transfers, from the pages that it has pinned.
        return;
    }
    let pair = rail.pair();
    let (sound, sound_far) = pair.buffers(Memory::Caller, MIB);
    for memory in [Memory::Caller, Memory::Memfd] {
        for release in Release::ALL {
            let (local, far) = pair.buffers(memory, LEN);
            Pair::round_trip(&pair.peer, &local, &far, 1);
            let hole = pair.remote.call((far.index, release), |site, (index, release)| {
                release.apply(&site.buffers[index], LEN / 2, 64 * KIB)
            });
            let refused = |transfer| assert_names(fails(ErrorKind::Fault, outcome(transfer)), "protected");
            for len in SIZES {
                // Beginning with the first byte of the hole, and ending with it.
                for offset in [hole, hole + 1 - len].map(|offset| offset as u64) {
                    refused(pair.peer.write(&local, 0, &far, offset, len));
                    let read = pair.peer.read(&local, 0, &far, offset, len);
                    if release == Release::ReadOnly { done(read) } else { refused(read) }
                }
            }
            let mut scattered = Direction::Write.batch();
            let [ours, theirs] = [0, hole as u64 - 4096].map(|offset| polyrail::Stride { offset, step: 64 });
            scattered.push_strided(&local, ours, &far, theirs, 16, 4000).unwrap();
            refused(pair.peer.submit(&scattered));
            fails(ErrorKind::Fault, outcome(pair.peer.atomic(&far, hole as u64, Atomic::Add(1u32))));
            fails(ErrorKind::Fault, outcome(pair.peer.atomic(&far, hole as u64, Atomic::Swap(1u64))));
            done(pair.peer.read(&local, 0, &far, 0, MIB));
            Pair::round_trip(&pair.peer, &sound, &sound_far, 2);
        }
    }
}

pub fn a_transfer_with_released_local_pages_fails_and_spares_its_process(rail: Rail) {
    if rail.is_verbs() {
        return;
    }
    let pair = rail.pair();
    let (local, far) = (Buffer::new(&pair.engine, Memory::Caller, LEN, 1), pair.remote.buffer(Memory::Memfd, LEN, 2));
    let hole = Release::Replace.apply(&local, LEN / 2, MIB);
    for len in SIZES {
        fails(ErrorKind::Fault, outcome(pair.peer.read(&local, hole, &far, 0, len)));
        fails(ErrorKind::Fault, outcome(pair.peer.write(&local, hole, &far, 0, len)));
    }
    fails(ErrorKind::Fault, local.read_into(hole, &mut [0; 8]));
    fails(ErrorKind::Fault, local.write_from(hole, &[0; 8]));
    fails(ErrorKind::Fault, local.atomic(hole, Atomic::<u64>::Fetch));
    pair.assert_works();
}

pub fn pages_that_are_replaced_and_registered_anew_show_their_new_contents(rail: Rail) {
    let pair = rail.pair();
    let mut address = 0;
    for seed in [2, 3, 4] {
        let (start, kept) = pair.remote.call((address, seed), |site, (address, seed)| {
            site.buffers.clear();
            let pages = Pages::at(address, LEN);
            let start = pages.base() as usize;
            (start, site.keep(Buffer::guarded(site.engine(), pages, seed, Rights::Read)))
        });
        address = start;
        let far = pair.remote.adopt(kept);
        let local = Buffer::new(&pair.engine, Memory::Caller, far.len() as usize, 1);
        done(Direction::Read.start(&pair.peer, &local, &far));
        local.assert_holds(seed);
    }
}
