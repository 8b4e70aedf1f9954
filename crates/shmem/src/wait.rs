//! How a PE waits: it spins, then yields, and at last sleeps. Stores into its memory wake nobody, so every sleep is short.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::job::Job;

/// A few microseconds' worth.
const SPINS: u32 = 256;
const YIELDING: Duration = Duration::from_millis(4);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Patience {
    polls: u32,
    idle_since: Option<Instant>,
}

impl Patience {
    /// Passes the time after a poll has come to nothing.
    #[inline]
    pub fn pause(&mut self, job: &Job) {
        if self.polls < SPINS && !job.shares_cores {
            self.polls += 1;
            std::hint::spin_loop();
        } else {
            self.give_way(job);
        }
    }

    fn give_way(&mut self, job: &Job) {
        job.send_unsent();
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        if idle > YIELDING {
            job.network.engine.stop_serving();
            // In proportion, so that no wait is made much longer.
            std::thread::sleep((idle / 64).min(LONGEST_SLEEP));
        } else if job.has_far && job.network.engine.serve() {
            self.idle_since = None;
        } else {
            std::thread::yield_now();
        }
    }
}

impl Job {
    #[inline]
    pub fn wait_for<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        let mut patience = Patience::default();
        loop {
            match ready() {
                Some(value) => return value,
                None => patience.pause(self),
            }
        }
    }

    /// The program has looked at a word without waiting, and may be doing so in a loop. Whoever is to change the word
    /// may need what we have not yet sent, or our core.
    #[inline]
    pub fn polled(&self) {
        if self.shares_cores {
            self.serve_or_yield();
        }
    }

    fn serve_or_yield(&self) {
        thread_local!(static POLLS: Cell<u32> = const { Cell::new(0) });
        POLLS.set(POLLS.get().wrapping_add(1));
        if POLLS.get().is_multiple_of(32) {
            self.send_unsent();
            if !(self.has_far && self.network.engine.serve()) {
                std::thread::yield_now();
            }
        }
    }
}
