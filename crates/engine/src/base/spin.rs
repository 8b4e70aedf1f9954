//! When a thread that polls gives its core away.
//!
//! A polling thread must yield, because the thread that it waits for may need its core. But a yield that no thread takes
//! only delays the next poll, and one that a computing thread takes loses a whole time slice. So each thread times its
//! yields, and makes them rarer while nobody takes them. While the process is [short of time](super::contention), its
//! threads do not yield at all, and sleep almost at once.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::contention::{is_contested, note_lost_time};

/// How long a thread keeps polling after its last progress. Waking a sleeper costs about a third of this.
pub(crate) const SPIN: Duration = Duration::from_micros(100);
/// The same while the process is short of time. It still catches a reply from a thread that is running on another core.
const SPIN_IF_CONTESTED: Duration = Duration::from_micros(10);
/// Two polls with no yield between them are this far apart only if the thread was kept from running.
const THROTTLED: Duration = Duration::from_millis(5);
/// How long a thread that cannot sleep takes its core for contested, after a yield has lost a time slice.
const CONTESTED_FOR: Duration = Duration::from_millis(100);
/// A yield that is shorter than this ran no other thread.
const UNTAKEN_YIELD: Duration = Duration::from_micros(3);
/// A yield that is longer than this went to a thread that computes.
const TIME_SLICE: Duration = Duration::from_micros(700);
/// How long a thread polls for a device's read, which shows no progress until it ends. It covers a few of a lane's
/// windows, which hold about 4 ms each.
const LONGEST_DEVICE_WAIT: Duration = Duration::from_millis(12);

/// The bounds on how long a thread polls between two yields.
struct Backoff {
    shortest: Duration,
    longest: Duration,
    /// The interval after a yield that nobody took.
    grow: fn(Duration) -> Duration,
}

/// For a thread that shares its cores with the engine's. Even it polls briefly first, because a reply from another core
/// comes sooner than the system call would return.
const SHARED_CORE: Backoff = Backoff {
    shortest: Duration::from_nanos(1200),
    longest: Duration::from_micros(8),
    grow: |interval| interval + interval / 8,
};

/// For a thread that should have a core to itself. Its longest interval exceeds a round trip.
const OWN_CORE: Backoff = Backoff {
    shortest: Duration::ZERO,
    longest: Duration::from_micros(40),
    grow: |interval| 2 * interval + UNTAKEN_YIELD / 8,
};

/// What a thread has learnt from its yields.
#[derive(Clone, Copy, Debug, PartialEq)]
struct History {
    /// How long it polls between yields.
    interval: Duration,
    /// Set if its last yield lost a time slice.
    contested_until: Option<Instant>,
}

thread_local! {
    static ON_SHARED_CORE: Cell<History> = const { Cell::new(SHARED_CORE.start()) };
    static ON_OWN_CORE: Cell<History> = const { Cell::new(OWN_CORE.start()) };
}

impl Backoff {
    const fn start(&self) -> History {
        History { interval: self.shortest, contested_until: None }
    }

    /// Also returns how long the yield took.
    fn yield_now(&self, history: History) -> (History, Duration) {
        let before = Instant::now();
        std::thread::yield_now();
        let took = before.elapsed();
        (self.after_yield(history, before, took), took)
    }

    fn after_yield(&self, history: History, at: Instant, took: Duration) -> History {
        if took < UNTAKEN_YIELD {
            History { interval: (self.grow)(history.interval).min(self.longest), contested_until: None }
        } else if took < TIME_SLICE {
            self.start()
        } else {
            History { interval: self.shortest, contested_until: Some(at + CONTESTED_FOR) }
        }
    }
}

/// One wait by polling. Its times count from any origin that the caller keeps to.
#[derive(Debug)]
pub struct Spin {
    progressed_at: Duration,
    yielded_at: Duration,
    /// Its last poll, if that found nothing and it did not yield.
    polled_at: Option<Duration>,
}

impl Spin {
    /// Starts a wait.
    pub fn new(now: Duration) -> Self {
        Self { progressed_at: now, yielded_at: now, polled_at: None }
    }

    /// Notes how a poll went, and yields if it found nothing and a yield is due.
    pub fn turn(&mut self, progress: bool, now: Duration) {
        if progress {
            *self = Self::new(now);
            return;
        }
        let since_last = self.polled_at.replace(now).map(|at| now.saturating_sub(at));
        if let Some(lost) = since_last.filter(|time| *time >= THROTTLED) {
            note_lost_time(lost);
        }
        if now >= self.yielded_at + ON_SHARED_CORE.get().interval && !is_contested() {
            let (history, took) = SHARED_CORE.yield_now(ON_SHARED_CORE.get());
            ON_SHARED_CORE.set(history);
            self.yielded_at = now;
            self.polled_at = None;
            if took >= TIME_SLICE {
                note_lost_time(took);
            }
        }
    }

    /// For a call that found nothing, and that its caller may be repeating in a loop: yields if that is worth it.
    pub fn give_way() {
        Self::new(Duration::ZERO).turn(false, SPIN);
    }

    /// Whether it is time to sleep instead.
    pub fn is_over(&self, now: Duration) -> bool {
        let idle_for = now.saturating_sub(self.progressed_at);
        idle_for >= SPIN || (idle_for >= SPIN_IF_CONTESTED && is_contested())
    }

    /// Whether it should go on all the same because `device_is_busy`. It never does while the process is short of time.
    pub(crate) fn waits_for_device(&self, now: Duration, device_is_busy: impl FnOnce() -> bool) -> bool {
        now < self.progressed_at + LONGEST_DEVICE_WAIT && !is_contested() && device_is_busy()
    }

    /// Polls until `is_ready`, and returns whether that came before it was time to sleep instead.
    pub fn until(mut is_ready: impl FnMut() -> bool) -> bool {
        if is_ready() {
            return true;
        }
        let (began, mut spin) = (Instant::now(), Self::new(Duration::ZERO));
        loop {
            let now = began.elapsed();
            if spin.is_over(now) {
                return false;
            }
            spin.turn(false, now);
            if is_ready() {
                return true;
            }
        }
    }

    /// For a thread that should have a core to itself and that nothing can wake: lets other threads run if that is
    /// due, given how long it has polled since it last did. Returns whether it was.
    ///
    /// On a contested core it takes the shortest sleep instead of yielding, as the scheduler lets a sleeper back sooner.
    pub fn offer_core(polled_for: Duration) -> bool {
        let history = ON_OWN_CORE.get();
        let interval = if history.contested_until.is_some() { OWN_CORE.longest } else { history.interval };
        if polled_for < interval {
            return false;
        }
        if history.contested_until.is_some_and(|until| Instant::now() < until) {
            std::thread::sleep(Duration::from_micros(1));
        } else {
            ON_OWN_CORE.set(OWN_CORE.yield_now(History { interval, ..history }).0);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yields_grow_rare_until_one_is_taken_and_a_lost_time_slice_marks_the_core_contested() {
        let now = Instant::now();
        for backoff in [SHARED_CORE, OWN_CORE] {
            let mut history = backoff.start();
            for _ in 0..20 {
                history = backoff.after_yield(history, now, Duration::from_micros(1));
            }
            assert_eq!(history, History { interval: backoff.longest, contested_until: None });
            let contested = backoff.after_yield(history, now, Duration::from_millis(3));
            assert_eq!(contested.contested_until, Some(now + CONTESTED_FOR));
            assert_eq!(backoff.after_yield(contested, now, Duration::from_micros(20)), backoff.start());
        }
    }
}
