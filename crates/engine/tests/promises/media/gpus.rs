use std::ffi::CStr;
use std::sync::atomic::Ordering::SeqCst;

use polyrail::{Atomic, ErrorKind, Rights, Stride};
use polyrail_lab::{Log, alone, eventually};

use crate::support::*;

/// Runs a test under the stand-in, or under the real driver for `scripts/test-gpu`.
macro_rules! on {
    ($medium:expr, $test:expr) => {
        alone(|| {
            $medium.choose();
            alone($test)
        })
    };
}

fn counter(name: &CStr) -> i64 {
    cuda::stand_in(name).load(SeqCst)
}

#[test]
fn without_a_driver_gpu_memory_is_refused_and_the_rest_works() {
    alone(|| {
        let pair = Rail::TCP.pair();
        if pair.engine.gpu_paths().is_ok() {
            return;
        }
        assert_names(fails(ErrorKind::System, pair.engine.allocate_gpu(0, KIB, Rights::None)), "CUDA");
        let pointer = 0x7000_0000_0000 as *mut u8;
        // SAFETY: both calls refuse the pointer.
        unsafe {
            assert_names(
                fails(ErrorKind::Invalid, pair.engine.register_gpu(0, pointer, KIB, Rights::None, ())),
                "CUDA",
            );
            assert_names(fails(ErrorKind::Invalid, pair.engine.register_raw(pointer, KIB, Rights::None, ())), "CUDA");
        }
        pair.assert_works();
    });
}

#[test]
fn new_gpu_memory_is_zero_and_takes_no_atomic() {
    on!(Medium::Gpu, || {
        let engine = Setup::loopback().start();
        let region = engine.allocate_gpu(0, MIB, Rights::ReadWrite).unwrap();
        assert_eq!(region.gpu(), Some(0));
        assert_names(fails(ErrorKind::Invalid, region.atomic(0, Atomic::Add(1u64))), "not host memory");
        assert!(region.into_vec().unwrap() == vec![0; MIB]);
        assert_names(fails(ErrorKind::System, engine.allocate_gpu(0, 1 << 50, Rights::None)), "OUT_OF_MEMORY");
        assert_names(fails(ErrorKind::System, engine.allocate_gpu(99, 1, Rights::None)), "no GPU 99");
        let paths = engine.gpu_paths().unwrap();
        assert!(paths.iter().any(|it| (it.gpu, &*it.rail) == (0, "host") && it.path.contains("IPC")), "{paths:?}");
        let mut context = 1usize;
        // SAFETY: it writes one local variable.
        unsafe { cuda::call(c"cuCtxGetCurrent", [&raw mut context as _, 0, 0]) };
        assert_eq!(context, 0, "the caller's thread was left with a context");
    });
}

#[test]
fn a_pointer_that_is_not_wholly_on_the_named_gpu_is_refused() {
    on!(Medium::Gpu, || {
        let (engine, device, host) = (Setup::loopback().start(), cuda::allocate(2 * MIB), Pages::new(MIB));
        let gpus = engine.gpu_paths().unwrap().iter().map(|path| path.gpu + 1).max().unwrap();
        let wrong = if gpus > 1 { "is on GPU 0" } else { "no GPU 1" };
        for (gpu, base, len, why) in [
            (1, device, MIB, wrong),
            (0, device + MIB, 1 << 40, "not GPU memory"),
            (0, host.base() as _, MIB, "not GPU"),
        ] {
            // SAFETY: the call refuses the range.
            let refused = unsafe { engine.register_gpu(gpu, base as _, len, Rights::None, ()) };
            assert_names(fails(ErrorKind::Invalid, refused), why);
        }
    });
}

/// These read the stand-in's counters, so `scripts/test-gpu` leaves them out.
mod stand_in {
    use super::*;

    /// Moves 8,000 short ranges there and back, and returns how many copies the driver was asked for here.
    fn calls_for_short_ranges() -> i64 {
        let pair = Rail::TCP.pair();
        let ((local, far), every_other) = (pair.buffers(Memory::Caller, 8000 * 512), Stride { offset: 0, step: 512 });
        for direction in Direction::BOTH {
            let mut batch = direction.batch();
            batch.push_strided(&local, every_other, &far, every_other, 256, 8000).unwrap();
            done(pair.peer.submit(&batch));
        }
        local.assert_pieces(1, (0..8000).map(|it| Piece { at: it * 512, seed: 2, from: it * 512, len: 256 }));
        far.assert_holds(2);
        counter(c"stand_in_copy_calls")
    }

    #[test]
    fn short_ranges_share_driver_calls_and_still_arrive_under_an_old_driver() {
        on!(Medium::Gpu, || assert!(calls_for_short_ranges() < 16_000 / 50));
        on!(Medium::OldGpu, || assert!(calls_for_short_ranges() >= 16_000));
    }

    #[test]
    fn ranges_that_overlap_are_never_one_batch() {
        on!(Medium::Gpu, || {
            let pair = Rail::TCP.pair();
            let (local, far) = pair.buffers(Memory::Caller, 4 * KIB);
            let mut batch = Direction::Write.batch();
            [0, 500, 200].into_iter().for_each(|at| batch.push(&local, at, &far, at as u64, 1000).unwrap());
            done(pair.peer.submit(&batch));
            far.assert_pieces(2, &[Piece::whole(1, 1500)]);
            // The second range reads what the first wrote.
            let (mut chain, itself) = (Direction::Write.batch(), local.descriptor());
            [(0, 2000), (2000, 3000)]
                .into_iter()
                .for_each(|(at, to)| chain.push(&local, at, &itself, to, 100).unwrap());
            done(pair.engine.copy(&chain));
            local.assert_pieces(1, [2000, 3000].map(|at| Piece { at, seed: 1, from: 0, len: 100 }));
        });
    }

    #[test]
    fn the_applications_own_copies_of_registered_memory_are_made_synchronous() {
        on!(Medium::Gpu, || {
            let engine = Setup::loopback().start();
            let _ours = engine.allocate_gpu(0, KIB, Rights::None).unwrap();
            let _theirs = Buffer::new(&engine, Memory::Caller, KIB, 1);
            assert_eq!(counter(c"stand_in_made_synchronous"), 2);
        });
    }

    #[test]
    fn staging_takes_only_pinned_memory_and_gives_it_back() {
        on!(Medium::Gpu, || {
            let pair = Rail::TCP.pair();
            let (local, far) = pair.buffers(Memory::Caller, 8 * MIB);
            let before = counter(c"stand_in_pageable_bytes");
            // More than the pool holds.
            for direction in Direction::BOTH {
                done(pair.peer.submit(&direction.repeated(&local, &far, 20)));
            }
            assert_eq!(counter(c"stand_in_pageable_bytes"), before);
        });
    }

    #[test]
    fn neighbours_copy_between_their_gpus_directly_and_unmap_what_is_deregistered() {
        on!(Medium::Gpu, || {
            let pair = Rail::HOST.pair();
            let (local, far) = pair.buffers(Memory::Caller, 8 * MIB);
            // A new lane's first slices are too short to be exported.
            eventually("slices come from the mapping", || {
                local.fill(1);
                done(Direction::Read.start(&pair.peer, &local, &far));
                local.assert_holds(2);
                counter(c"stand_in_imported_bytes") > 8 * MIB as i64
            });
            far.revoke();
            eventually("the mapping is closed", || counter(c"stand_in_imports") == 0);
        });
    }

    /// Moves bytes to a neighbour and back with the stand-in's `switch` on, and expects this one line in the log.
    fn assert_falls_back(switch: Option<&CStr>, line: &str) {
        let (log, pair) = (Log::capture(), Rail::HOST.pair());
        switch.inspect(|switch| cuda::stand_in(switch).store(1, SeqCst));
        let (local, far) = pair.buffers(Memory::Caller, 8 * MIB);
        let mut round = 0..;
        // A new lane's first slices are too short to be exported.
        eventually("it has fallen back", || {
            Pair::round_trip(&pair.peer, &local, &far, round.next().unwrap());
            round.start > 2 && !log.lines("").is_empty()
        });
        log.assert_has(1, "");
        log.assert_has(1, line);
    }

    #[test]
    fn each_slower_path_still_moves_the_bytes_and_logs_one_line() {
        on!(Medium::OldGpu, || assert_falls_back(None, "the CUDA driver is older than 12.8"));
        on!(Medium::Gpu, || assert_falls_back(Some(c"stand_in_no_pinning"), "pageable buffers, since cuMemHostAlloc"));
        on!(Medium::Gpu, || assert_falls_back(Some(c"stand_in_no_exports"), "within this host: cuIpcGetMemHandle"));
        on!(Medium::Gpu, || assert_falls_back(Some(c"stand_in_no_imports"), "copied directly: cuIpcOpenMemHandle"));
    }

    #[test]
    fn a_failing_gpu_fails_its_transfers_and_no_others() {
        on!(Medium::Gpu, || {
            let pair = Rail::TCP.pair();
            let ((local, far), (host, theirs)) = (pair.buffers(Memory::Caller, MIB), pair.buffers(Memory::Memfd, MIB));
            cuda::stand_in(c"stand_in_broken").store(1, SeqCst);
            for direction in Direction::BOTH {
                assert_names(fails(ErrorKind::Fault, outcome(direction.start(&pair.peer, &local, &far))), "GPU");
            }
            assert_names(fails(ErrorKind::Fault, local.read_into(0, &mut [0])), "CUDA_ERROR_ECC_UNCORRECTABLE");
            far.assert_holds(2);
            Pair::round_trip(&pair.peer, &host, &theirs, 0);
        });
    }
}
