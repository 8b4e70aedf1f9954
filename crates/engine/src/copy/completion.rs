//! Where a transfer's outcome is left.

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::{Mutex, OnceLock};

use polyrail_proto::Time;
use polyrail_proto::initiator::Output;

use crate::base::error::Result;
use crate::base::sync::{Wakers, lock};
use crate::memory::locals::Locals;

/// Until it has ended or is dropped, it counts among the users of its local regions.
#[derive(Debug)]
pub(crate) struct Completion {
    pub submitted_at: Time,
    pub locals: Locals,
    pub ended: OnceLock<(Result<Output>, Time)>,
    pub wakers: Mutex<Wakers>,
}

impl Completion {
    pub fn new(submitted_at: Time, locals: Locals) -> Self {
        for memory in locals.iter() {
            memory.users.fetch_add(1, SeqCst);
        }
        Self { submitted_at, locals, ended: OnceLock::new(), wakers: Mutex::default() }
    }

    pub fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    pub fn end(&self, result: Result<Output>, now: Time) {
        if self.ended.set((result, now)).is_ok() {
            self.leave_regions();
        }
        let wakers = std::mem::take(&mut *lock(&self.wakers));
        wakers.wake();
    }

    fn leave_regions(&self) {
        for memory in self.locals.iter() {
            memory.users.fetch_sub(1, Release);
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if !self.has_ended() {
            self.leave_regions();
        }
    }
}
