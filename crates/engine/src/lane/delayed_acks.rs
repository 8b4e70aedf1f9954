//! Sending the replies to several notifications together, since a reply costs as much as the message that it answers.

use std::time::Duration;

use polyrail_proto::Time;

/// Replies share a send until there are this many, or the first is this old.
const MOST_DELAYED: u8 = 32;
const LONGEST_DELAY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct DelayedAcks {
    /// How many such replies are unsent, or `MOST_DELAYED` if anything else is.
    pub unsent: u8,
    due: Time,
}

impl DelayedAcks {
    /// Whether replies are unsent, and all of them may wait.
    pub fn may_wait(&self) -> bool {
        (1..MOST_DELAYED).contains(&self.unsent)
    }

    /// A reply that may wait is about to be added to a buffer that is empty or not.
    pub fn add(&mut self, now: Time, buffer_is_empty: bool) {
        if self.unsent == 0 {
            self.due = if buffer_is_empty { now + LONGEST_DELAY } else { now };
        }
        self.unsent = if self.unsent < MOST_DELAYED && now < self.due { self.unsent + 1 } else { MOST_DELAYED };
    }

    /// Something that may not wait is about to be added.
    pub fn add_urgent(&mut self) {
        self.unsent = MOST_DELAYED;
    }
}
