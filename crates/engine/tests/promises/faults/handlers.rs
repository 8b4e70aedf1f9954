//! The engine's handler for faults, beside the program's own handlers and signal masks.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;

use polyrail::{Atomic, ErrorKind};
use polyrail_lab::{Node, alone};

use crate::support::*;

static FOUND: OnceLock<libc::sigaction> = OnceLock::new();
static REPORTS: AtomicUsize = AtomicUsize::new(0);

/// Acts as Python's `faulthandler` does: it reports, puts back the handler that it found, and raises the signal again.
extern "C" fn report(signal: c_int) {
    // SAFETY: these calls are allowed in a handler.
    unsafe {
        if REPORTS.fetch_add(1, Ordering::SeqCst) > 0 {
            libc::_exit(99);
        }
        libc::sigaction(signal, FOUND.get().unwrap(), std::ptr::null_mut());
        libc::raise(signal);
    }
}

extern "C" fn exit_with_the_count_of_reports(_: c_int) {
    // SAFETY: it is allowed in a handler.
    unsafe { libc::_exit(40 + REPORTS.load(Ordering::SeqCst) as c_int) };
}

fn handle_faults_with(handler: extern "C" fn(c_int)) -> libc::sigaction {
    // SAFETY: zeroes are a valid action, and both handlers do only what a handler may.
    unsafe {
        let (mut action, mut found): (libc::sigaction, _) = std::mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_NODEFER;
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, &mut found), 0);
        found
    }
}

fn crash(remote: Remote, by_signal: bool) -> std::process::ExitStatus {
    drop(remote.start(by_signal, |_, by_signal| {
        // SAFETY: the process is meant to end here, and without leaving a core file.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            if by_signal {
                libc::raise(libc::SIGSEGV);
            } else {
                libc::memset(std::hint::black_box(8) as *mut _, 0, std::hint::black_box(1));
            }
        }
    }));
    remote.wait()
}

/// Returns the offset of a page that it has protected.
fn protect(pair: &Pair, far: &Far) -> u64 {
    pair.remote.call(far.index, |site, index| Release::Protect.apply(&site.buffers[index], 0, 64 * KIB)) as u64
}

#[test]
fn the_programs_own_crash_still_ends_it() {
    alone(|| {
        for by_signal in [false, true] {
            assert_eq!(crash(Remote::local(&Rail::TCP.setup()), by_signal).signal(), Some(libc::SIGSEGV));
        }
    });
}

#[test]
fn handlers_from_before_and_after_the_engine_see_only_the_programs_own_crash() {
    alone(|| {
        let node = Node::<Site>::local();
        node.call((), |_, ()| _ = handle_faults_with(exit_with_the_count_of_reports));
        let pair = Pair::join(&Rail::TCP.setup(), Remote::start_in(node, &Rail::TCP.setup()));
        let (local, far) = pair.buffers(Memory::Caller, MIB);
        let hole = protect(&pair, &far);
        fails(ErrorKind::Fault, outcome(pair.peer.read(&local, 0, &far, hole, 8)));

        pair.remote.call((), |_, ()| _ = FOUND.set(handle_faults_with(report)));
        sleep(millis(2));
        fails(ErrorKind::Fault, outcome(pair.peer.read(&local, 0, &far, hole, 8)));
        assert_eq!(pair.remote.call((), |_, ()| REPORTS.load(Ordering::SeqCst)), 0);
        assert_eq!(crash(pair.remote, false).code(), Some(41));
    });
}

#[test]
fn a_caller_that_blocks_every_signal_leaves_peers_to_the_workers() {
    alone(|| {
        let pair = Rail::HOST.pair();
        let far = pair.remote.buffer(Memory::Caller, MIB, 2);
        let hole = protect(&pair, &far);
        let serving = pair.remote.start((), |site, ()| {
            // SAFETY: zeroes are a valid set, and the calls change only this thread's mask.
            unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
            }
            while site.engine().try_notification().unwrap().is_none() {
                site.engine().serve();
            }
        });
        for _ in 0..500 {
            fails(ErrorKind::Fault, outcome(pair.peer.atomic(&far, hole, Atomic::Add(1u64))));
        }
        done(pair.peer.notify(b"enough"));
        serving.wait();
    });
}
