//! Registering, listing and deregistering.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use polyrail::{Allocator, Atomic, ErrorKind, Region, RemoteRegion, Rights};
use polyrail_lab::{Usage, eventually};

use crate::support::*;

pub fn new_memory_is_zero_and_comes_back_as_a_vector(rail: Rail) {
    let pair = rail.pair();
    let len = 70_001;
    let far = pair.remote.buffer(Memory::Memfd, len, 2);
    let allocators = [Allocator::Memfd, Allocator::Mmap, Allocator::Sysv];
    let allocated = allocators.map(|allocator| pair.engine.allocate_with(allocator, len, Rights::None));
    let others = [pair.engine.allocate(len, Rights::None), pair.engine.register(vec![0; len], Rights::None)];
    for region in allocated.into_iter().chain(others).map(Result::unwrap) {
        assert!(region.len() == len && !region.is_empty() && region.rights() == Rights::None);
        let mut bytes = vec![1; len];
        region.read_into(0, &mut bytes).unwrap();
        assert!(bytes == vec![0; len]);
        done(Direction::Read.start(&pair.peer, &region, &far));
        region.write_from(len - 3, b"end").unwrap();
        fails(ErrorKind::OutOfBounds, region.write_from(len - 2, b"end"));
        fails(ErrorKind::OutOfBounds, region.read_into(usize::MAX, &mut bytes));
        assert!(region.into_vec().unwrap() == [&pattern(2, len - 3)[..], b"end"].concat());
    }
}

pub fn memory_from_ucx_works_like_any_other(rail: Rail) {
    if !has_library(polyrail::Transport::Ucx) {
        return;
    }
    let pair = rail.pair();
    let zeroed = pair.engine.allocate_with(Allocator::Ucx, 70_001, Rights::None).unwrap();
    assert!(zeroed.into_vec().unwrap() == vec![0; 70_001]);
    assert_names(pair.engine.allocate_with(Allocator::Ucx, 1 << 60, Rights::None).err().unwrap(), 1u64 << 60);
    for len in [0, 5000, 3 * MIB + 1] {
        let (local, far) = pair.buffers(Memory::Ucx, len);
        Pair::round_trip(&pair.peer, &local, &far, 1);
    }
    let (far, before) = (pair.remote.buffer(Memory::Caller, 8 * MIB, 2), Usage::of_this_process());
    for round in 0..8 {
        Pair::round_trip(&pair.peer, &Buffer::new(&pair.engine, Memory::Ucx, 8 * MIB, 1), &far, round);
    }
    eventually("its memory is given back", || is_flat(before, Usage::of_this_process()));
    let kept = Buffer::new(&pair.engine, Memory::Ucx, MIB, 5);
    drop(pair);
    kept.assert_holds(5);
}

pub fn empty_regions_work(rail: Rail) {
    let pair = rail.pair();
    for memory in Memory::ALL {
        let (local, far) = pair.buffers(memory, 0);
        assert!(local.is_empty() && far.is_empty());
        Pair::round_trip(&pair.peer, &local, &far, 1);
    }
    assert!(pair.engine.register(Vec::new(), Rights::Read).unwrap().into_vec().unwrap().is_empty());
}

pub fn a_peer_lists_the_regions_it_may_use_as_they_are_now(rail: Rail) {
    let pair = rail.pair();
    assert!(pair.peer.regions().unwrap().is_empty());
    let (local, far) = pair.buffers(Memory::Caller, 5000);
    let address = pair.remote.call(far.index, |site, index| {
        site.keep(Buffer::with_rights(site.engine(), Memory::Memfd, 10, 0, Rights::None));
        site.buffers[index].set_label("weights").unwrap();
        site.buffers[index].address_or_offset()
    });
    let [listed] = &pair.peer.regions().unwrap()[..] else { panic!("expected one region") };
    let listed = RemoteRegion::from_bytes(&listed.to_bytes()).unwrap();
    assert_eq!((listed.label(), listed.len(), listed.rights()), ("weights", 5000, Rights::ReadWrite));
    assert_eq!((listed.id(), listed.incarnation(), listed.address()), (far.id(), pair.peer.incarnation(), address));
    Pair::round_trip(&pair.peer, &local, &listed, 1);
    far.revoke();
    assert!(pair.peer.regions().unwrap().is_empty());
}

pub fn a_list_of_regions_may_be_larger_than_a_frame(rail: Rail) {
    let pair = rail.pair();
    let count = polyrail_proto::limits::MAX_FRAME_BYTES / polyrail::limits::MAX_NAME_BYTES + 100;
    pair.remote.call(count, |site, count| {
        for _ in 0..count {
            let region = site.engine().register(vec![0], Rights::Read).unwrap();
            region.set_label(&"x".repeat(polyrail::limits::MAX_NAME_BYTES)).unwrap();
            std::mem::forget(region);
        }
    });
    let ids: std::collections::HashSet<_> = pair.peer.regions().unwrap().iter().map(RemoteRegion::id).collect();
    assert_eq!(ids.len(), count);
}

pub fn a_file_can_be_read_and_its_shrinking_is_an_error(rail: Rail) {
    let pair = rail.pair();
    let len = 3 * MIB;
    let mut writer = new_file(0);
    writer.write_all(&pattern(5, len)).unwrap();
    let file = std::fs::File::open(format!("/proc/self/fd/{}", writer.as_raw_fd())).unwrap();
    let region = pair.engine.register_file(&file, 0..len as u64, Rights::Read).unwrap();
    assert_eq!((region.len(), region.rights()), (len, Rights::Read));
    fails(ErrorKind::Denied, region.write_from(0, b"x"));
    let far = pair.remote.buffer(Memory::Caller, len, 2);
    fails(ErrorKind::Denied, outcome(Direction::Read.start(&pair.peer, &region, &far)));
    done(Direction::Write.start(&pair.peer, &region, &far));
    far.assert_holds(5);

    far.fill(2);
    let arguments = (pair.engine.card().to_bytes(), region.descriptor().to_bytes());
    pair.remote.call(arguments.clone(), |site, (card, file)| {
        let (peer, file) = (site.meet(&card), RemoteRegion::from_bytes(&file).unwrap());
        done(Direction::Read.start(&peer, &site.buffers[0], &file));
    });
    far.assert_holds(5);

    writer.set_len(4096).unwrap();
    pair.remote.call(arguments, |site, (card, file)| {
        let (peer, file) = (site.meet(&card), RemoteRegion::from_bytes(&file).unwrap());
        for (offset, len) in [(0, 3 * MIB), (MIB as u64, 8), (MIB as u64, 40 * KIB)] {
            fails(ErrorKind::Fault, promptly(|| outcome(peer.read(&site.buffers[0], 0, &file, offset, len))));
        }
        done(peer.read(&site.buffers[0], 0, &file, 0, 4096));
    });
    for len in [8, MIB] {
        fails(ErrorKind::Fault, promptly(|| outcome(pair.peer.write(&region, MIB, &far, 0, len))));
    }
    assert!(region.read_into(MIB, &mut [0; 8]).is_err());
    pair.assert_works();
}

pub fn unmapped_memory_is_refused_and_an_owner_is_dropped_on_deregistering(rail: Rail) {
    let engine = rail.setup().start();
    let pages = Arc::new(Pages::new(MIB));
    let base = pages.base();
    // SAFETY: the owner keeps the range mapped.
    let region = unsafe { engine.register_raw(base, MIB, Rights::ReadWrite, pages.clone()) }.unwrap();
    assert_eq!((region.as_ptr(), Arc::strong_count(&pages)), (base, 2));
    region.deregister().unwrap();
    assert_eq!(Arc::strong_count(&pages), 1);
    for (base, len) in [(0, 8), (4096, 4096), (base as usize, usize::MAX), (base as usize, 1 << 46)] {
        // SAFETY: the engine documents that it refuses such ranges, and no peer learns of them.
        let refused = unsafe { engine.register_raw(base as *mut u8, len, Rights::None, ()) };
        fails_with(&[ErrorKind::Fault, ErrorKind::Invalid], refused);
    }
    for allocator in [Allocator::Memfd, Allocator::Mmap, Allocator::Sysv] {
        for len in [usize::MAX, 1 << 60] {
            assert_names(engine.allocate_with(allocator, len, Rights::None).err().unwrap(), len);
        }
    }
}

pub fn a_revoked_region_keeps_its_bytes_for_its_owner(rail: Rail) {
    let pair = rail.pair();
    for memory in Memory::ALL {
        let (local, far) = pair.buffers(memory, MIB);
        pair.remote.call(far.index, |site, index| (0..2).for_each(|_| Region::revoke(&site.buffers[index]).unwrap()));
        for direction in Direction::BOTH {
            fails(ErrorKind::Stale, outcome(direction.start(&pair.peer, &local, &far)));
        }
        local.assert_holds(1);
        far.assert_holds(2);
    }
}

pub fn an_alias_has_its_own_rights_and_is_revoked_alone_or_with_its_region(rail: Rail) {
    let pair = rail.pair();
    let engine = &pair.engine;
    let (ours, far) = pair.buffers(Memory::Caller, 2 * MIB);
    let region = Arc::new(ours.register_part(engine, 0, ours.len(), Rights::None));
    let peer_tries = |direction: Direction, region: &Region| {
        let arguments = (direction, engine.card().to_bytes(), region.descriptor().to_bytes());
        pair.remote.call(arguments, |site, (direction, card, region)| {
            let (peer, region) = (site.meet(&card), RemoteRegion::from_bytes(&region).unwrap());
            outcome(direction.start(&peer, &site.buffers[0], &region)).map_err(|error| format!("{:?}", error.kind()))
        })
    };
    let readable = engine.alias(&region, Rights::Read).unwrap();
    for seed in [3, 4] {
        let writable = engine.alias(&region, Rights::Write).unwrap();
        far.fill(seed);
        assert_eq!(peer_tries(Direction::Write, &writable), Ok(()));
        assert_eq!(peer_tries(Direction::Read, &writable), Err("Denied".into()));
        writable.revoke().unwrap();
        far.fill(9);
        assert_eq!(peer_tries(Direction::Write, &writable), Err("Stale".into()));
        assert_eq!(peer_tries(Direction::Read, &readable), Ok(()));
        far.assert_holds(seed);
    }
    let writable = engine.alias(&region, Rights::Write).unwrap();
    region.revoke().unwrap();
    assert_eq!(peer_tries(Direction::Write, &writable), Err("Stale".into()));
    assert_eq!(peer_tries(Direction::Read, &readable), Err("Stale".into()));
    fails(ErrorKind::Stale, engine.alias(&region, Rights::Write));
    fails(ErrorKind::Invalid, rail.setup().start().alias(&region, Rights::Write));
    ours.assert_holds(4);
}

pub fn read_only_memory_can_only_be_a_source(rail: Rail) {
    static CONSTANT: [u8; 100 * KIB] = [7; 100 * KIB];
    let pair = rail.pair();
    // SAFETY: the bytes are static, and the engine documents that it never writes to read-only memory.
    let register =
        |rights| unsafe { pair.engine.register_raw(CONSTANT.as_ptr().cast_mut(), CONSTANT.len(), rights, ()) };
    fails(ErrorKind::Denied, register(Rights::ReadWrite));
    let (region, far) = (register(Rights::Read).unwrap(), pair.remote.buffer(Memory::Caller, CONSTANT.len(), 2));
    fails(ErrorKind::Denied, outcome(Direction::Read.start(&pair.peer, &region, &far)));
    fails(ErrorKind::Denied, region.atomic(0, polyrail::Atomic::Add(1u32)));
    done(Direction::Write.start(&pair.peer, &region, &far));
    pair.remote.call(far.index, |site, index| site.buffers[index].assert_equals(&CONSTANT));
}

pub fn overlapping_regions_are_deregistered_in_every_order_under_traffic(rail: Rail) {
    let pair = rail.pair();
    let source = pair.remote.buffer(Memory::Memfd, MIB, 2);
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut whole = Buffer::new(&pair.engine, Memory::Caller, 2 * MIB, 1);
        whole.revoke();
        let mut parts = [0, 0, MIB / 2].map(|at| Some(whole.register_part(&pair.engine, at, MIB, Rights::ReadWrite)));
        let names = parts.each_ref().map(|part| part.as_ref().unwrap().descriptor().to_bytes());
        let writer =
            pair.remote.start((pair.engine.card().to_bytes(), names, source.index), |site, (card, names, source)| {
                let (peer, mut live) =
                    (site.meet(&card), names.map(|name| RemoteRegion::from_bytes(&name).unwrap()).to_vec());
                while !live.is_empty() {
                    let write = |part| Direction::Write.start(&peer, &site.buffers[source], part);
                    let mut writes = live.iter().map(write).collect::<Vec<_>>().into_iter().map(outcome);
                    let stale = |error: &polyrail::Error| assert_eq!(error.kind(), ErrorKind::Stale, "{error}");
                    live.retain(|_| writes.next().unwrap().inspect_err(stale).is_ok());
                }
            });
        for index in order {
            whole.fill(3);
            eventually("the remaining regions are written", || !whole.has(Piece::whole(3, 2 * MIB)));
            parts[index].take().unwrap().deregister().unwrap();
        }
        whole.fill(4);
        writer.wait();
        whole.assert_holds(4);
    }
}

pub fn deregistered_memory_is_given_back_by_both_ends(rail: Rail) {
    let pair = rail.pair();
    let far = pair.remote.buffer(Memory::Caller, 8 * MIB, 2);
    let churn = |rounds| {
        for (round, memory) in (0..rounds).zip(Memory::ALL.into_iter().cycle()) {
            Pair::round_trip(&pair.peer, &Buffer::new(&pair.engine, memory, 8 * MIB, 1), &far, round);
        }
    };
    churn(4);
    let before = [Usage::of_this_process(), pair.remote.usage()];
    churn(scaled(40) as u64);
    eventually("memory and descriptors return", || {
        is_flat(before[0], Usage::of_this_process()) && is_flat(before[1], pair.remote.usage())
    });
}

pub fn a_vector_taken_back_holds_every_write_that_succeeded(rail: Rail) {
    let pair = rail.pair();
    let region = pair.engine.allocate(32 * MIB, Rights::ReadWrite).unwrap();
    let arguments = (pair.engine.card().to_bytes(), region.descriptor().to_bytes());
    let counter = pair.remote.start(arguments, |site, (card, region)| {
        let (peer, region) = (site.meet(&card), RemoteRegion::from_bytes(&region).unwrap());
        (0u64..).take_while(|_| peer.atomic(&region, 0, Atomic::Add(1u64)).unwrap().wait().is_ok()).count() as u64
    });
    eventually("the peer counts", || region.atomic(0, Atomic::<u64>::Fetch).unwrap() > 0);
    let bytes = region.into_vec().unwrap();
    assert_eq!(bytes[..8], counter.wait().to_ne_bytes());
}
