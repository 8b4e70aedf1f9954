//! How fast a lane delivers, and so how much it may hold.
//!
//! A lane's window is what it delivers in a few round trips and a few milliseconds. Every lane's queue is then equally long
//! in time, so a lane twenty times slower finishes a transfer's tail with the rest.
//!
//! Where either end keeps losing its core, a lane delivers in bursts between pauses. A window shorter than a pause would
//! deliver less with each burst, and the link would seem ever slower. So the window also covers the recent pauses.

use std::time::Duration;

use crate::Time;

const MIN_SLICE: u64 = 16 << 10;
const MIN_WINDOW: u64 = 2 * MIN_SLICE;
const MAX_WINDOW: u64 = 256 << 20;
const FIRST_WINDOW: f64 = (64 << 10) as f64;
/// Seconds of delivery that a window holds beyond its round trip. It must ride out the scheduler's hiccups.
const QUEUE_SECONDS: f64 = 0.004;
/// The same where processor time matters more than latency. On a slow link, each slice costs far more than its bytes.
const LONG_QUEUE_SECONDS: f64 = 0.012;
/// One is for a slice to come. A lost packet holds up all behind it for up to two more, and the rest lets the rate grow.
const ROUND_TRIPS: f64 = 4.0;
/// Seconds of busy time over which the rate is averaged. Shapers pass bursts that would distort a shorter average.
const AVERAGING_SECONDS: f64 = 0.025;
/// The longest pause that is covered, and the seconds of busy time in which one is forgotten.
const LONGEST_PAUSE: f64 = 0.025;
const FORGETTING_SECONDS: f64 = 0.1;
/// A handshake may have waited long for a peer that was busy.
const LONGEST_GUESS: Duration = Duration::from_millis(2);

#[derive(Debug)]
pub(super) struct Pace {
    /// Bytes delivered and the seconds that they took, both fading.
    delivered: f64,
    busy: f64,
    /// How much of the first guess is still in those two.
    guess: f64,
    queue_seconds: f64,
    /// Seconds by which a recent reply was later than its bytes and a round trip explain.
    pause: f64,
    /// The last delivery, or when the lane last left idleness.
    busy_since: Time,
    /// The shortest round trip seen, or a guess until a request has been answered.
    pub round_trip: Duration,
    /// The handshake's counts too. Under load every request waits in a queue, and a window that took that wait for
    /// the path's length would keep the queue long.
    shortest_seen: Duration,
    in_flight: u64,
}

impl Pace {
    /// Takes the handshake's round trip. The window then grows by what is delivered, as in a slow start.
    pub fn new(round_trip: Duration, long_queue: bool) -> Self {
        let queue_seconds = if long_queue { LONG_QUEUE_SECONDS } else { QUEUE_SECONDS };
        Self {
            delivered: FIRST_WINDOW,
            busy: QUEUE_SECONDS,
            queue_seconds,
            guess: 1.0,
            pause: 0.0,
            busy_since: Time::ZERO,
            round_trip: round_trip.min(LONGEST_GUESS),
            shortest_seen: round_trip,
            in_flight: 0,
        }
    }

    pub fn sent(&mut self, now: Time, bytes: u64) {
        if self.in_flight == 0 {
            self.busy_since = now;
        }
        self.in_flight += bytes;
    }

    pub fn answered(&mut self, now: Time, sent_at: Time, bytes: u64) {
        self.shortest_seen = self.shortest_seen.min(now.saturating_sub(sent_at));
        self.round_trip = self.shortest_seen;
        // With next to nothing in flight, the time taken shows the round trip and not the rate.
        if bytes > 0 && self.in_flight >= MIN_SLICE {
            let took = now.saturating_sub(self.busy_since).as_secs_f64().min(2.0 * AVERAGING_SECONDS);
            let late = took - bytes as f64 / self.rate() - self.round_trip.as_secs_f64();
            self.pause = (self.pause * FORGETTING_SECONDS / (FORGETTING_SECONDS + took)).max(late.min(LONGEST_PAUSE));
            let fade = AVERAGING_SECONDS / (AVERAGING_SECONDS + took);
            self.delivered = self.delivered * fade + bytes as f64;
            self.busy = self.busy * fade + took;
            self.guess *= fade;
        }
        if bytes > 0 {
            self.busy_since = now;
            self.in_flight -= bytes;
        }
    }

    pub fn withdrawn(&mut self, bytes: u64) {
        self.in_flight -= bytes;
    }

    /// Bytes a second.
    pub fn rate(&self) -> f64 {
        self.delivered / self.busy
    }

    pub fn window(&self) -> u64 {
        let seconds = self.queue_seconds.max(2.0 * self.pause) + ROUND_TRIPS * self.round_trip.as_secs_f64();
        ((self.rate() * seconds) as u64).clamp(MIN_WINDOW, MAX_WINDOW)
    }

    /// The largest slice for this lane: several fit its window, so that it never runs dry between replies.
    pub fn slice(&self, most: u64) -> u64 {
        (self.window() / 4 / MIN_SLICE * MIN_SLICE).clamp(MIN_SLICE, most)
    }

    /// Seconds until `bytes` more would be delivered.
    pub fn finish(&self, bytes: u64) -> f64 {
        self.round_trip.as_secs_f64() + (self.in_flight + bytes) as f64 / self.rate()
    }

    /// The same for bulk on a fabric, where one lane's window holds more than most transfers. A lane that was judged by
    /// the first guess, or by one slow slice, would never get the work that shows its rate. So the guess is left out,
    /// and a lane that has long been idle counts as the fastest.
    pub fn finish_hopefully(&self, now: Time, bytes: u64) -> f64 {
        let (delivered, busy) = (self.delivered - self.guess * FIRST_WINDOW, self.busy - self.guess * QUEUE_SECONDS);
        let is_stale = now.saturating_sub(self.busy_since).as_secs_f64() > AVERAGING_SECONDS;
        match delivered >= 1.0 {
            has_rate if self.in_flight == 0 && (is_stale || !has_rate) => f64::EPSILON,
            true => self.round_trip.as_secs_f64() + (self.in_flight + bytes) as f64 * busy / delivered,
            false => self.finish(bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After replies that each took `wait`, at 20 MB/s.
    fn after_replies(mut pace: Pace, wait: Duration) -> Pace {
        let mut now = Time::ZERO + wait;
        for _ in 0..200 {
            pace.sent(now, 20_000);
            now += Duration::from_millis(1);
            pace.answered(now, now - wait, 20_000);
        }
        pace
    }

    #[test]
    fn a_long_queue_gives_a_slow_lane_larger_slices() {
        let round_trip = Duration::from_micros(100);
        let slice = |long_queue| after_replies(Pace::new(round_trip, long_queue), round_trip).slice(1 << 20);
        assert_eq!([slice(false), slice(true)], [MIN_SLICE, 3 * MIN_SLICE]);
    }

    #[test]
    fn a_wait_in_a_queue_is_not_taken_for_a_long_path() {
        let [short, long] = [100, 100_000].map(Duration::from_micros);
        let pace = after_replies(Pace::new(short, false), long);
        assert!(pace.round_trip == short && pace.window() < 100_000, "{pace:?}");
        let pace = after_replies(Pace::new(2 * long, false), long);
        assert!(pace.round_trip == long && pace.window() > 8_000_000, "{pace:?}");
    }
}
