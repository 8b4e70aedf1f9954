//! The handler for `SIGSEGV` and `SIGBUS`. Whatever is not a guarded call's fault goes to the handler that it replaced.
//!
//! A handler that is installed later, such as Python's `faulthandler`, would report our faults as crashes. So ours is
//! put back in front. That later handler may pass a signal on to the one that it found, which was ours too. For the
//! chain to end, each replaced handler has a slot, and each slot a handler function of its own.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::time::Duration;

use super::cpu;
use crate::base::logging::log_once;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
const SLOTS: usize = 8;
const HANDLERS: [Handler; SLOTS] =
    [handle::<0>, handle::<1>, handle::<2>, handle::<3>, handle::<4>, handle::<5>, handle::<6>, handle::<7>];
/// How long a thread trusts its last look at the handlers and at its mask, which takes three system calls.
const TRUSTED_FOR: Duration = Duration::from_millis(1);

/// By signal and then by slot.
static REPLACED: [[OnceLock<libc::sigaction>; SLOTS]; 2] = [const { [const { OnceLock::new() }; SLOTS] }; 2];

fn replaced(signal: c_int) -> &'static [OnceLock<libc::sigaction>; SLOTS] {
    &REPLACED[usize::from(signal == libc::SIGBUS)]
}

/// Puts our handler in front of any other.
pub(crate) fn install() {
    for signal in SIGNALS {
        // SAFETY: zeroes are a valid action, and the call only fills it in.
        let current = unsafe {
            let mut current: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut current);
            current
        };
        if !HANDLERS.iter().any(|handler| *handler as usize == current.sa_sigaction) {
            replace(signal, current);
        }
    }
}

fn replace(signal: c_int, current: libc::sigaction) {
    let holds_current = |slot: &OnceLock<libc::sigaction>| {
        let held = slot.get_or_init(|| current);
        held.sa_sigaction == current.sa_sigaction && held.sa_flags == current.sa_flags
    };
    let Some(slot) = replaced(signal).iter().position(holds_current) else {
        log_once!(warn, "signal {signal} has had over {SLOTS} handlers, so a request for unmapped memory may be fatal");
        return;
    };
    // The other handler runs inside ours, so ours takes the mask and the stack that it asked for.
    let mut ours = current;
    ours.sa_sigaction = HANDLERS[slot] as usize;
    ours.sa_flags = (current.sa_flags | libc::SA_SIGINFO) & !libc::SA_RESETHAND;
    if matches!(current.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) {
        ours.sa_flags |= libc::SA_ONSTACK;
    }
    // SAFETY: the handler has the signature that `SA_SIGINFO` says, and does only what a signal handler may.
    unsafe { libc::sigaction(signal, &ours, null_mut()) };
}

/// Whether a fault on this thread would be caught. It is not if the thread blocks the signals, since the kernel then
/// kills the process. A thread that serves peers calls this at each turn, which also keeps our handler in front.
pub(crate) fn is_ready(now: Duration) -> bool {
    thread_local!(static LAST_LOOK: Cell<(Duration, bool)> = const { Cell::new((Duration::MAX, false)) });
    let (looked_at, was_ready) = LAST_LOOK.get();
    if now.abs_diff(looked_at) < TRUSTED_FOR {
        return was_ready;
    }
    install();
    // SAFETY: zeroes are a valid set, and the calls only fill it in and read it.
    let is_ready = unsafe {
        let mut blocked = std::mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, null(), &mut blocked);
        SIGNALS.iter().all(|signal| libc::sigismember(&blocked, *signal) == 0)
    };
    LAST_LOOK.set((now, is_ready));
    is_ready
}

extern "C" fn handle<const SLOT: usize>(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both, and so does a handler that chains to one with `SA_SIGINFO`.
    let (details, interrupted) = unsafe { (info.as_ref(), context.cast::<libc::ucontext_t>().as_mut()) };
    // A signal that a process has sent has a code of zero or less.
    let is_fault = details.is_some_and(|details| details.si_code > 0);
    if is_fault && interrupted.is_some_and(cpu::recover) {
        return;
    }
    if let Some(action) = replaced(signal)[SLOT].get() {
        // SAFETY: the action was installed for this signal, and these are the signal's arguments.
        unsafe { pass_on(action, is_fault, signal, info, context) };
    }
}

/// Does what the kernel would have done if `action` were still installed.
///
/// # Safety
/// It must be called from a handler of `signal`, with that handler's arguments.
unsafe fn pass_on(
    action: &libc::sigaction,
    is_fault: bool,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: `signal` and `raise` are allowed in a handler, and the action's flags say what type its handler has.
    unsafe {
        match action.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                // A fault happens again by itself, and its core dump then shows the right instruction.
                if !is_fault {
                    libc::raise(signal);
                }
            }
            handler => {
                if action.sa_flags & libc::SA_RESETHAND != 0 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                if action.sa_flags & libc::SA_SIGINFO != 0 {
                    std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
                } else {
                    std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
                }
            }
        }
    }
}
