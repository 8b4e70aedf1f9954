//! Exit, signals and fork.

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use polyrail::{ErrorKind, RemoteRegion, Rights};
use polyrail_lab::{Log, alone, eventually, in_lab};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Exit {
    AfterClosing,
    WithoutClosing,
    Signal(i32),
}

/// Gives this process and its nodes their own /dev/shm, /tmp and System V segments, so that leftovers can be counted.
fn use_private_shared_memory() {
    // SAFETY: the strings are terminated, and entering a host gave this process its own mounts.
    unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWIPC), 0);
        for folder in [c"/dev/shm", c"/tmp"] {
            assert_eq!(libc::mount(c"tmpfs".as_ptr(), folder.as_ptr(), c"tmpfs".as_ptr(), 0, std::ptr::null()), 0);
        }
    }
}

fn exit_with_work_in_flight(rail: Rail, exit: Exit) {
    let pair = rail.pair();
    let buffers = Memory::ALL.map(|memory| pair.buffers(memory, MIB));
    let names = buffers.each_ref().map(|(local, _)| local.descriptor().to_bytes());
    pair.remote.call((pair.engine.card().to_bytes(), names), |site, (card, names)| {
        let peer = site.meet(&card);
        for (source, name) in site.buffers.iter().zip(names) {
            drop(peer.submit(&Direction::Write.repeated(source, &RemoteRegion::from_bytes(&name).unwrap(), 50_000)));
        }
    });
    let read = pair.peer.submit(&Direction::Read.repeated(&buffers[0].0, &buffers[0].1, 50_000)).unwrap();
    eventually("work is in flight", || buffers[0].0.has(Piece::whole(2, 64)));
    let _locals = buffers.map(|(local, _)| local);
    match exit {
        Exit::Signal(signal) => pair.remote.signal(signal),
        Exit::WithoutClosing => drop(pair.remote.start((), |_, ()| -> () { std::process::exit(7) })),
        Exit::AfterClosing => drop(pair.remote.start((), |site, ()| -> () {
            // The engine goes before the regions and peers that refer to it.
            drop(site.engine.take());
            *site = Site::default();
            std::process::exit(7)
        })),
    }
    let Pair { remote, engine: _engine, .. } = pair;
    let status = promptly(|| remote.wait());
    match exit {
        Exit::Signal(signal) => assert_eq!(status.signal(), Some(signal)),
        _ => assert_eq!(status.code(), Some(7), "{exit:?} ended with {status}"),
    }
    assert!(promptly(|| read.cancel()).is_err());
}

#[test]
fn a_process_exits_with_work_in_flight_and_leaves_nothing() {
    in_lab(|lab| {
        lab.bare_host().enter();
        use_private_shared_memory();
        let signals = [libc::SIGINT, libc::SIGTERM, libc::SIGKILL].map(Exit::Signal);
        for exit in [Exit::AfterClosing, Exit::WithoutClosing].into_iter().chain(signals) {
            [Rail::TCP, Rail::HOST].into_iter().for_each(|rail| exit_with_work_in_flight(rail, exit));
        }
        for folder in ["/dev/shm", "/tmp"] {
            assert_eq!(std::fs::read_dir(folder).unwrap().count(), 0, "files were left in {folder}");
        }
        let segments = std::fs::read_to_string("/proc/sysvipc/shm").unwrap();
        assert_eq!(segments.lines().count(), 1, "segments were left:\n{segments}");
    });
}

#[test]
fn signals_that_interrupt_system_calls_fail_nothing() {
    extern "C" fn ignore(_: i32) {}
    alone(|| {
        // SAFETY: the handler does nothing, and zeroes are a valid `sigaction` that does not restart calls.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as extern "C" fn(i32) as usize;
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
        }
        let log = Log::capture();
        let interrupt_every_thread = |_| {
            for thread in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                let id: libc::c_long = thread.file_name().to_str().unwrap().parse().unwrap();
                // SAFETY: no pointers, and only threads of this process can be named.
                unsafe { libc::syscall(libc::SYS_tgkill, std::process::id() as libc::c_long, id, libc::SIGUSR1) };
            }
            std::thread::sleep(std::time::Duration::from_micros(200));
        };
        for rail in [Rail::TCP, Rail::HOST] {
            let remote = Remote::local(&rail.setup());
            let far = remote.buffer(Memory::Caller, 2 * MIB, 2);
            repeat_during(interrupt_every_thread, || {
                let engine = rail.setup().start();
                let (peer, local) =
                    (engine.connect(&remote.address).unwrap(), Buffer::new(&engine, Memory::Memfd, 2 * MIB, 1));
                (0..50).for_each(|round| Pair::round_trip(&peer, &local, &far, round));
                let start = std::time::Instant::now();
                assert!(engine.wait_notification(millis(50)).unwrap().is_none() && start.elapsed() >= millis(50));
                // A starved machine may take a lane for dead now and then. No lane may break.
                assert!(lane_total(&peer, |lane| lane.failures) <= 3);
                assert_eq!(log.lines(" failed: "), log.lines(" failed: it fell silent"));
            });
        }
    });
}

/// Runs `child` in a forked child, and returns its id.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the child uses only the engine, whose behaviour after a fork is what is tested, and never returns.
    unsafe {
        let id = libc::fork();
        assert!(id >= 0);
        if id == 0 {
            libc::alarm(20);
            libc::exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
        }
        id
    }
}

fn reap(child: i32) -> std::process::ExitStatus {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    ExitStatusExt::from_raw(status)
}

fn fork_under_load(rail: Rail) {
    let pair = rail.pair();
    for memory in Memory::ALL {
        let ((local, far), childs) = (pair.buffers(memory, 2 * MIB), pair.remote.buffer(memory, MIB, 2));
        let (peer, far) = (&pair.peer, &far.descriptor);
        let mut held = Some((Buffer::new(&pair.engine, memory, MIB, 1), peer.ping().unwrap()));
        let load = |round| Pair::round_trip(peer, &local, far, round);
        repeat_during(load, || {
            for round in 0..5 {
                let child = fork(|| {
                    let (inherited, transfer) = held.take().unwrap();
                    fails(ErrorKind::Forked, outcome(Direction::Write.start(peer, &inherited, &childs)));
                    fails(ErrorKind::Forked, outcome(peer.ping()));
                    fails(ErrorKind::Forked, peer.regions());
                    fails(ErrorKind::Forked, inherited.write_from(0, b"child"));
                    fails(ErrorKind::Forked, pair.engine.allocate(8, Rights::None));
                    fails(ErrorKind::Forked, pair.engine.connect(&pair.remote.address));
                    fails(ErrorKind::Forked, pair.engine.wait_notification(SOON));
                    promptly(|| drop((transfer.wait(), transfer.cancel(), peer.lanes(), peer.clone())));
                    drop((inherited, transfer));
                    pair.engine.close();

                    let own = rail.setup().start();
                    assert_ne!(own.incarnation(), pair.engine.incarnation());
                    let buffer = Buffer::new(&own, memory, MIB, 1);
                    Pair::round_trip(&own.connect(&pair.remote.address).unwrap(), &buffer, &childs, round);
                });
                let status = reap(child);
                assert!(status.success(), "the child ended with {status}");
            }
        });
        let (kept, _) = held.unwrap();
        kept.assert_holds(1);
        Pair::round_trip(peer, &kept, &childs, 9);
    }
    assert_eq!(lane_total(&pair.peer, |lane| lane.failures), 0, "a child disturbed its parent's lanes");
}

#[test]
fn a_forked_child_gets_errors_makes_its_own_engine_and_spares_its_parent() {
    alone(|| [Rail::TCP, Rail::HOST].into_iter().for_each(fork_under_load));
}

#[test]
fn a_child_that_lingers_keeps_neither_port_nor_lanes_of_a_closed_engine() {
    in_lab(|lab| {
        lab.bare_host().enter();
        for visitor in [Rail::TCP.setup(), Setup::loopback()] {
            let setup = Setup::at("127.0.0.1:7000");
            let (engine, visitor) = (setup.start(), Remote::local(&visitor));
            visitor.call(engine.card().to_bytes(), |site, card| done(site.meet(&card).ping()));
            let (mut started, starting) = std::io::pipe().unwrap();
            let child = fork(move || {
                drop(starting);
                std::thread::sleep(2 * SOON);
            });
            // A child lets go of the port only once it has had a core.
            std::io::copy(&mut started, &mut std::io::sink()).unwrap();
            drop(engine);
            let restarted = catch_unwind(AssertUnwindSafe(|| {
                let _engine = setup.start();
                visitor.call((), |site, ()| drop(fails(ErrorKind::Stale, promptly(|| outcome(site.peers[0].ping())))));
            }));
            // SAFETY: no pointers, and the id is our unreaped child's.
            unsafe { libc::kill(child, libc::SIGKILL) };
            reap(child);
            restarted.unwrap();
        }
    });
}

#[test]
fn a_limit_on_the_size_of_files_raises_no_signal() {
    alone(|| {
        let limit = libc::rlimit { rlim_cur: 1 << 20, rlim_max: 1 << 20 };
        // SAFETY: the call only reads `limit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        let [near, far] = [(); 2].map(|()| polyrail::Engine::builder().listen("127.0.0.1").start().unwrap());
        let error = far.allocate(2 << 20, Rights::Read).unwrap_err();
        assert!(error.kind() == ErrorKind::System && error.to_string().contains("ulimit -f"), "{error}");
        far.allocate_with(polyrail::Allocator::Mmap, 2 << 20, Rights::Read).unwrap();
        // The host rail's rings are over the limit too, so this takes TCP.
        near.meet(&far.card()).unwrap().ping().unwrap().wait().unwrap();
    });
}

#[test]
fn a_container_may_forbid_every_faster_way() {
    alone(|| {
        polyrail_lab::forbid_system_calls(&[libc::SYS_vmsplice, libc::SYS_memfd_create, libc::SYS_process_vm_readv]);
        let [near, far] = [(); 2].map(|()| polyrail::Engine::builder().listen("127.0.0.1").start().unwrap());
        let bytes: Vec<_> = (0..3 << 20).map(|at| (at % 251) as u8).collect();
        let source = near.register(bytes.clone(), Rights::None).unwrap();
        let target = far.register(vec![0; bytes.len()], Rights::Write).unwrap();
        near.meet(&far.card())
            .unwrap()
            .write(&source, 0, &target.descriptor(), 0, bytes.len())
            .unwrap()
            .wait()
            .unwrap();
        assert!(target.into_vec().unwrap() == bytes);
    });
}
