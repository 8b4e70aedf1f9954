//! Locks, as Mellor-Crummey and Scott's queue: first come, first served, and each PE waits on its own memory.
//!
//! A lock's first half is the queue's tail, which counts on one PE. Its second half is each PE's place in the queue.
//! PEs are numbered from 1 in both.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use crate::atomic::{Kind, Operation};
use crate::call::Site;
use crate::context::Haste;
use crate::job::Job;
use crate::memory::{Address, Place, Span};

/// Set in a PE's place when its turn has come. The other bits name the PE after it.
const GRANTED: u32 = 1 << 31;

struct Lock {
    job: &'static Job,
    call: Site,
    tail: Place,
    ours: Span,
    me: u64,
}

impl Lock {
    fn at(call: Site, address: Address) -> Self {
        let (job, both) = (Job::of(call), address.span(8));
        Self {
            job,
            call,
            tail: job.space.locate_words(call, both, 8, true),
            ours: both.part(4, 4),
            me: job.me as u64 + 1,
        }
    }

    fn on_tail(&self, kind: Kind, expected: u64, value: u64) -> u64 {
        // An array of locks is spread over the PEs.
        let home = self.tail.offset / 8 % self.job.pes;
        self.job.own.fetch(self.job, self.call, home, (self.tail, 4), Operation { kind, value, expected })
    }

    fn tell(&self, pe: u64, bits: u64) {
        if pe > self.job.pes as u64 || pe == self.me {
            self.call.fail(format_args!("this PE holds the lock already, or the lock did not begin as zero"));
        }
        let operation = Operation::new(Kind::Or, bits);
        self.job.own.update(self.job, self.call, pe as usize - 1, (self.tail.after(4), 4), operation, Haste::Now);
    }

    fn await_bits(&self, bits: u32) -> u32 {
        self.job.wait_for(|| Some(self.ours.as_u32().load(SeqCst) & bits).filter(|set| *set != 0))
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_set_lock(call: Site, address: Address) {
    let lock = Lock::at(call, address);
    let before = lock.on_tail(Kind::Swap, 0, lock.me);
    if before != 0 {
        lock.tell(before, lock.me);
        lock.await_bits(GRANTED);
        lock.ours.as_u32().fetch_and(!GRANTED, SeqCst);
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_test_lock(call: Site, address: Address) -> c_int {
    let lock = Lock::at(call, address);
    let was_held = lock.on_tail(Kind::CompareSwap, 0, lock.me) != 0;
    if was_held {
        lock.job.polled();
    }
    was_held.into()
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_clear_lock(call: Site, address: Address) {
    let lock = Lock::at(call, address);
    lock.job.default.quiet(lock.job);
    if lock.ours.as_u32().load(SeqCst) == 0 {
        match lock.on_tail(Kind::CompareSwap, lock.me, 0) {
            0 => call.fail(format_args!("the lock is not set")),
            last if last == lock.me => return,
            _ => {}
        }
    }
    let next = lock.await_bits(!GRANTED);
    lock.ours.as_u32().store(0, SeqCst);
    lock.tell(next.into(), GRANTED.into());
}
