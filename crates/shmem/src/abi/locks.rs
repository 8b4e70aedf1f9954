//! Locks, as Mellor-Crummey and Scott's queue: first come, first served, and each PE waits on its own memory.
//!
//! A lock's first half is the queue's tail, of which only one PE's copy is used. Its second half is each PE's node in
//! the queue. PEs are numbered from 1 in both.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use crate::call::CallSite;
use crate::job::Job;
use crate::memory::{Address, AtomicKind, AtomicOp, Place, Span};
use crate::rma::{Context, Urgency};
use crate::transport::{LocalPe, after_poll, wait_for};

/// Set in a PE's node when its turn has come. The other bits name the PE after it.
const GRANTED: u32 = 1 << 31;

struct Lock {
    local: &'static LocalPe,
    context: &'static Context,
    call: CallSite,
    tail: Place,
    our_node: Span,
    /// This PE's number, counted from 1.
    me: u64,
}

impl Lock {
    fn at(call: CallSite, address: Address) -> Self {
        let job = Job::of(call);
        let local = &job.local;
        let tail = local.space.locate_words(call, address, 8, 8, true);
        let our_node = local.space.ours(tail.after(4), 4);
        Self { local, context: &job.contexts.internal, call, tail, our_node, me: local.me as u64 + 1 }
    }

    /// Applies an atomic to the tail, and returns its earlier value.
    fn update_tail(&self, kind: AtomicKind, expected: u64, value: u64) -> u64 {
        // An array of locks is spread over the PEs.
        let home = self.tail.offset / 8 % self.local.pes;
        self.context.fetch(self.local, self.call, home, (self.tail, 4), AtomicOp { kind, value, expected })
    }

    /// Sets bits in another PE's node.
    fn set_bits(&self, pe: u64, bits: u64) {
        if pe > self.local.pes as u64 || pe == self.me {
            self.call.fail(format_args!("this PE holds the lock already, or the lock did not begin as zero"));
        }
        let operation = AtomicOp::new(AtomicKind::Or, bits);
        self.context.update(self.local, self.call, pe as usize - 1, (self.tail.after(4), 4), operation, Urgency::Now);
    }

    /// Waits until any of these bits is set in our node, and returns those that are.
    fn await_bits(&self, bits: u32) -> u32 {
        wait_for(self.local, || match self.our_node.as_u32().load(SeqCst) & bits {
            0 => None,
            set => Some(set),
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_set_lock(call: CallSite, address: Address) {
    let lock = Lock::at(call, address);
    let before = lock.update_tail(AtomicKind::Swap, 0, lock.me);
    if before != 0 {
        lock.set_bits(before, lock.me);
        lock.await_bits(GRANTED);
        lock.our_node.as_u32().fetch_and(!GRANTED, SeqCst);
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_test_lock(call: CallSite, address: Address) -> c_int {
    let lock = Lock::at(call, address);
    let was_held = lock.update_tail(AtomicKind::CompareSwap, 0, lock.me) != 0;
    if was_held {
        after_poll(lock.local);
    }
    was_held.into()
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_clear_lock(call: CallSite, address: Address) {
    let lock = Lock::at(call, address);
    Job::of(call).contexts.default.quiet(lock.local);
    if lock.our_node.as_u32().load(SeqCst) == 0 {
        match lock.update_tail(AtomicKind::CompareSwap, lock.me, 0) {
            0 => call.fail(format_args!("the lock is not set")),
            last if last == lock.me => return,
            _ => {}
        }
    }
    let next = lock.await_bits(!GRANTED);
    lock.our_node.as_u32().store(0, SeqCst);
    lock.set_bits(next.into(), GRANTED.into());
}
