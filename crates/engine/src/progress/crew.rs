//! Threads that help with one large copy.
//!
//! The thread that owns the copy works on it too, and never waits for a helper that has not begun. So helpers that
//! find no free core cost nothing.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::spin::SPIN;
use crate::sync::{lock, spawn, wait_until};

/// One helper is woken for this many parts, since waking it costs about as much as doing one.
const PARTS_PER_HELPER: usize = 3;

pub(crate) struct Crew {
    size: usize,
    /// The cores that the engine started with. A helper would otherwise keep those of a pinned caller that started it.
    cores: Option<CpuSet>,
    board: Arc<Board>,
}

#[derive(Default)]
struct Board {
    state: Mutex<State>,
    changed: Condvar,
    /// Counts the jobs posted, so that a spinning helper need not take the lock.
    posted: AtomicU64,
}

#[derive(Default)]
struct State {
    job: Option<Arc<Job>>,
    helpers: Vec<JoinHandle<()>>,
    asleep: usize,
    stopped: bool,
}

struct Job {
    /// Valid until `done` reaches `parts`, despite its type.
    work: *const (dyn Fn(usize) + Sync),
    parts: usize,
    next: AtomicUsize,
    done: AtomicUsize,
}

// SAFETY: `work` points to something `Sync`, and is called only while its owner waits.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// A panic in here would free `work` under the other threads, so it aborts: that is what `extern "C"` is for.
    extern "C" fn help(&self) {
        while let Some(part) = Some(self.next.fetch_add(1, Relaxed)).filter(|part| *part < self.parts) {
            // SAFETY: this part is not yet counted as done, so the owner is still inside `share`.
            unsafe { (*self.work)(part) };
            self.done.fetch_add(1, AcqRel);
        }
    }
}

impl Crew {
    /// A crew of up to `size` helpers, each started when it is first needed.
    pub fn new(size: usize) -> Self {
        Self { size, cores: sched_getaffinity(None).ok(), board: Arc::default() }
    }

    /// Calls `work` once for each part, on this thread and on any helpers that are free, and returns when all are done.
    pub fn share(&self, parts: usize, work: &(dyn Fn(usize) + Sync)) {
        let wanted = (parts / PARTS_PER_HELPER).min(self.size);
        if wanted == 0 {
            return (0..parts).for_each(work);
        }
        // SAFETY: only the lifetime changes, and no call is made after this function returns.
        let work = unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(work) };
        let job = Arc::new(Job { work, parts, next: AtomicUsize::new(0), done: AtomicUsize::new(0) });
        let mut state = lock(&self.board.state);
        state.job = Some(Arc::clone(&job));
        self.board.posted.fetch_add(1, Release);
        if state.helpers.len() < wanted && !state.stopped {
            let (board, cores) = (Arc::clone(&self.board), self.cores);
            state.helpers.extend(spawn("polyrail-copy", move || {
                cores.inspect(|cores| _ = sched_setaffinity(None, cores));
                board.serve();
            }));
        }
        let sleepers = wanted.saturating_sub(state.helpers.len() - state.asleep);
        drop(state);
        (0..sleepers).for_each(|_| self.board.changed.notify_one());
        job.help();
        wait_until(|| job.done.load(Acquire) == parts);
    }

    pub fn stop(&self) {
        let mut state = lock(&self.board.state);
        state.stopped = true;
        let helpers = std::mem::take(&mut state.helpers);
        state.asleep = 0;
        drop(state);
        self.board.changed.notify_all();
        helpers.into_iter().for_each(|helper| _ = helper.join());
    }
}

impl Board {
    fn serve(&self) {
        let mut seen = 0;
        loop {
            let idle_since = Instant::now();
            while self.posted.load(Acquire) == seen && idle_since.elapsed() < SPIN {
                std::thread::yield_now();
            }
            let mut state = lock(&self.state);
            if !state.stopped {
                state.asleep += 1;
                let no_news = |state: &mut State| !state.stopped && self.posted.load(Acquire) == seen;
                state = self.changed.wait_while(state, no_news).unwrap_or_else(PoisonError::into_inner);
            }
            if state.stopped {
                return;
            }
            state.asleep -= 1;
            seen = self.posted.load(Acquire);
            let job = state.job.clone();
            drop(state);
            job.inspect(|job| job.help());
        }
    }
}
