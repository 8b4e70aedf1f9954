//! An engine's time.

use std::time::Instant;

use polyrail_proto::Time;

/// Counts from the engine's start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(&self) -> Time {
        self.0.elapsed()
    }
}

/// A time in the form that an atomic can hold.
pub(crate) fn nanos(time: Time) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
