//! How a PE waits: it spins, then yields, and at last sleeps. Stores into its memory wake nobody, so every sleep is
//! short.

use std::cell::Cell;
use std::time::{Duration, Instant};

use polyrail::Transfer;
use polyrail::internal::Spin;

use super::LocalPe;

/// A few microseconds' worth.
const SPINS: u32 = 256;
/// How long a wait goes without progress before it begins to sleep.
const TIME_BEFORE_SLEEP: Duration = Duration::from_millis(4);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// A program that polls in its own loop gives way once in this many calls.
const POLLS_BETWEEN_YIELDS: u32 = 32;

/// How far one wait has gone from spinning towards sleeping.
#[derive(Default)]
pub struct Backoff {
    spins: u32,
    idle: Option<Idle>,
}

struct Idle {
    /// When the wait last saw progress.
    since: Instant,
    /// When it last offered the core to other threads.
    yielded_at: Instant,
}

impl Backoff {
    /// Passes the time after a poll has come to nothing.
    #[inline]
    pub fn pause(&mut self, local: &LocalPe) {
        if self.spins < SPINS && !local.shares_cores() {
            self.spins += 1;
            std::hint::spin_loop();
        } else if let Some(idle_for) = self.serve_or_yield(local) {
            local.network.engine.stop_serving();
            // In proportion, so that no wait is made much longer.
            std::thread::sleep((idle_for / 64).min(LONGEST_SLEEP));
        }
    }

    /// Serves peers, or lets other threads run. Once it is time to sleep instead, says for how long nothing has come.
    fn serve_or_yield(&mut self, local: &LocalPe) -> Option<Duration> {
        local.held_back.send();
        let now = Instant::now();
        let idle = self.idle.get_or_insert(Idle { since: now, yielded_at: now });
        if now - idle.since > TIME_BEFORE_SLEEP {
            return Some(now - idle.since);
        }
        if local.has_far && local.network.engine.serve() {
            self.idle = None;
        } else if local.is_oversubscribed {
            std::thread::yield_now();
        } else if Spin::offer_core(now - idle.yielded_at) {
            idle.yielded_at = Instant::now();
        }
        None
    }
}

/// Polls `ready` until it gives a value.
#[inline]
pub fn wait_for<T>(local: &LocalPe, mut ready: impl FnMut() -> Option<T>) -> T {
    let mut backoff = Backoff::default();
    loop {
        match ready() {
            Some(value) => return value,
            None => backoff.pause(local),
        }
    }
}

/// Waits for a transfer as for anything else, until it is time to sleep, which the engine does better.
pub fn wait_for_transfer<T>(local: &LocalPe, transfer: &Transfer<T>) -> polyrail::Result<T> {
    let mut backoff = Backoff::default();
    while !local.is_oversubscribed && !transfer.has_ended() {
        if transfer.advance() {
            backoff = Backoff::default();
        } else if backoff.serve_or_yield(local).is_some() {
            break;
        }
    }
    transfer.wait()
}

/// The program has looked at a word without waiting, and may be doing so in a loop. Whoever is to change the word may
/// need what we have not yet sent, or our core.
#[inline]
pub fn after_poll(local: &LocalPe) {
    if local.shares_cores() {
        give_way_now_and_then(local);
    }
}

#[inline(never)]
fn give_way_now_and_then(local: &LocalPe) {
    thread_local!(static POLLS: Cell<u32> = const { Cell::new(0) });
    POLLS.set(POLLS.get().wrapping_add(1));
    if POLLS.get().is_multiple_of(POLLS_BETWEEN_YIELDS) {
        local.held_back.send();
        let has_served = local.has_far && local.network.engine.serve();
        if !has_served {
            std::thread::yield_now();
        }
    }
}
