//! One line in the log when a client loses its master or a holder, and one when it is back, whichever thread sees it.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use polyrail::internal::lock;

/// Holders that never come back are forgotten beyond this many.
const MOST_HOLDERS: usize = 1024;

#[derive(Default)]
pub struct EventLog {
    /// Counts losses and recoveries of the master, so it is odd while there is none.
    era: AtomicU64,
    failed_holders: Mutex<VecDeque<String>>,
}

impl EventLog {
    /// A connection to a master has opened. Returns the era that it belongs to.
    pub fn master_answered(&self) -> u64 {
        match self.era.fetch_update(Relaxed, Relaxed, |era| (era % 2 == 1).then_some(era + 1)) {
            Ok(lost) => {
                log::warn!("calls go on: a master answers again");
                lost + 1
            }
            Err(era) => era,
        }
    }

    /// Idle connections find out long after the first, and belong to an era that is over by then.
    pub fn master_lost(&self, era: u64, why: impl Display) {
        if self.era.compare_exchange(era, era + 1, Relaxed, Relaxed).is_ok() {
            log::warn!("calls wait for a master, since the connection to the last one failed: {why}");
        }
    }

    pub fn holder_answered(&self, holder: &str) {
        let mut failed = lock(&self.failed_holders);
        if let Some(at) = failed.iter().position(|known| known == holder) {
            failed.remove(at);
            log::warn!("holder {holder:?} is used again: a transfer with it has succeeded");
        }
    }

    pub fn holder_failed(&self, holder: &str, why: impl Display) {
        let mut failed = lock(&self.failed_holders);
        if failed.iter().all(|known| known != holder) {
            failed.truncate(MOST_HOLDERS);
            failed.push_front(holder.to_owned());
            log::warn!("other holders are preferred to {holder:?}: {why}");
        }
    }
}
