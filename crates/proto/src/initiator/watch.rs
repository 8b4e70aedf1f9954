//! Tells a dead lane from a slow one, a paused peer and a busy CPU.
//!
//! A lane that is silent for longer than its own gaps explain comes under doubt, and every lane is pinged. An answer on
//! a sibling convicts it, unless the network shows that its path works. With no answer anywhere the peer may only be
//! paused, so the lane gets far longer. A wrong conviction costs a fence and a dial, never correctness.

use std::time::Duration;

use crate::Time;

const PATIENCE: Duration = Duration::from_millis(20);
const MOST_PATIENCE: Duration = Duration::from_secs(1);
/// A peer that wakes may answer a sibling just before the lane itself.
const GRACE: Duration = Duration::from_millis(8);
/// With no sibling to ask, a new connection is the probe. It also escapes TCP's long retransmission back-off.
const ALONE: Duration = Duration::from_secs(1);
/// A middlebox can acknowledge what it never delivers, so a working path excuses silence only this long.
const EXCUSE: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Finding {
    Nothing,
    /// Ping every lane.
    Doubt,
    Dead,
}

#[derive(Debug)]
pub(super) struct Watch {
    /// When bytes last came, or the lane last left idleness.
    heard: Time,
    /// The longest recent silence that ended well.
    gap: Duration,
    /// When its path was last seen to work in this silence.
    excused: Option<Time>,
    doubted: Option<Time>,
    sibling_answered: Option<Time>,
    /// It has been pinged, and has said nothing since.
    pub on_trial: bool,
}

impl Watch {
    pub fn new(now: Time) -> Self {
        Self { heard: now, gap: Duration::ZERO, excused: None, doubted: None, sibling_answered: None, on_trial: false }
    }

    /// The lane was idle and now awaits a reply.
    pub fn start(&mut self, now: Time) {
        self.heard = now;
    }

    pub fn heard(&mut self, now: Time) {
        let silence = now.saturating_sub(self.heard);
        // One long pause of the peer must not dull the watch, so the gap at most doubles each time.
        let gap = (self.gap - self.gap / 8).max(silence.min(PATIENCE.max(2 * self.gap)));
        *self = Self { gap, ..Self::new(now) };
    }

    /// Examines a lane that awaits a reply. `answered` is when the latest request that any lane has answered was sent,
    /// and `caution` is extra patience after wrong convictions.
    pub fn examine(
        &mut self,
        now: Time,
        round_trip: Duration,
        caution: Duration,
        answered: Time,
        path_works: impl FnOnce() -> bool,
    ) -> Finding {
        let silence = now.saturating_sub(self.heard);
        let patience = (PATIENCE.max(self.gap * 3 / 2) + caution).min(MOST_PATIENCE) + 4 * round_trip;
        let Some(doubted) = self.doubted else {
            // Each excuse doubles the wait, so a paused peer gets few pings.
            let due = self.excused.map_or(patience, |excused| 2 * excused.saturating_sub(self.heard));
            self.doubted = (silence >= due).then_some(now);
            return if self.doubted.is_some() { Finding::Doubt } else { Finding::Nothing };
        };
        if answered >= doubted {
            self.sibling_answered.get_or_insert(now);
        }
        let convicted = self.sibling_answered.is_some_and(|at| now >= at + GRACE);
        if !convicted && now < doubted + ALONE + 4 * round_trip {
            return Finding::Nothing;
        }
        if (convicted && silence >= EXCUSE && self.excused.is_some()) || !path_works() {
            return Finding::Dead;
        }
        (self.excused, self.doubted, self.sibling_answered) = (Some(now), None, None);
        Finding::Nothing
    }
}
