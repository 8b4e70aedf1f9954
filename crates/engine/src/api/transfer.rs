//! A transfer under way, and the ways to wait for it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use polyrail_proto::Time;
use polyrail_proto::initiator::{Cause, Output, TransferId};

use crate::base::error::Result;
use crate::base::spin::Spin;
use crate::base::sync::{lock, sleep_until};
use crate::copy::completion::Completion;
use crate::link::state::Link;
use crate::runtime::shared::Shared;

/// A transfer that has been submitted. It can be tested, waited for, awaited and cancelled, from any thread.
///
/// Dropping it lets the transfer run on. A clone names the same transfer.
pub struct Transfer<T = ()> {
    pub(crate) shared: Arc<Shared>,
    /// `None` for a copy between our own regions.
    pub(crate) link: Option<Arc<Link>>,
    pub(crate) id: TransferId,
    pub(crate) completion: Arc<Completion>,
    pub(crate) small: bool,
    pub(crate) value: fn(&Output) -> T,
}

impl<T> Transfer<T> {
    /// Makes what progress it can without waiting, and returns the outcome if the transfer has ended.
    pub fn test(&self) -> Option<Result<T>> {
        self.outcome().or_else(|| {
            let now = self.shared.now();
            if !self.drive(now, false) {
                Spin::new(self.completion.submitted_at).turn(false, now);
            }
            self.outcome()
        })
    }

    /// Whether it has ended. Unlike [`test`](Transfer::test), this makes no progress and never yields the core.
    pub fn has_ended(&self) -> bool {
        self.outcome().is_some()
    }

    /// Waits for the transfer to end, which it does within a quarter of a second of its deadline, unless a file or GPU
    /// of ours hangs while it stores the bytes of a read.
    pub fn wait(&self) -> Result<T> {
        // Only a wait without a limit may block on a disk.
        if self.link.is_none() && !self.has_ended() {
            self.shared.local_copies.help(self.id);
        }
        loop {
            if let Some(outcome) = self.wait_for(Duration::MAX) {
                return outcome;
            }
        }
    }

    /// Waits for at most `timeout`. After `None` the transfer is still running.
    pub fn wait_for(&self, timeout: Duration) -> Option<Result<T>> {
        let mut now = self.shared.now();
        let (give_up, mut spin) = (now.saturating_add(timeout), Spin::new(now));
        let polling_caller = &self.shared.polling_caller;
        while !spin.is_over(now)
            || spin.waits_for_device(now, || self.link.as_ref().is_some_and(|link| link.claimed_lane_awaits_bulk()))
        {
            if let Some(outcome) = self.outcome() {
                return Some(outcome);
            }
            let mut progress = self.drive(now, true);
            if self.completion.has_ended() || now >= give_up {
                return self.outcome();
            }
            progress |= polling_caller.has_lanes() && polling_caller.serve(&self.shared, now);
            now = self.shared.now();
            spin.turn(progress, now);
        }
        polling_caller.leave(&self.shared);
        sleep_until(Instant::now().checked_add(give_up.saturating_sub(now)), |waker| self.outcome_or_wake(waker))
    }

    /// Stops the transfer and waits for it to end, which takes at most a quarter of a second.
    /// It succeeds if it was too far along to stop. Either way, its local memory is quiet afterwards.
    pub fn cancel(&self) -> Result<T> {
        self.stop();
        self.wait()
    }

    /// As [`cancel`](Transfer::cancel), without waiting for the end.
    #[doc(hidden)]
    pub fn stop(&self) {
        match &self.link {
            _ if self.has_ended() => {}
            Some(link) => link.cancel(&self.shared, self.id),
            None => self.shared.local_copies.stop(self.id, &Cause::Cancelled),
        }
    }

    /// The time from its submission to its end, or to now.
    pub fn elapsed(&self) -> Duration {
        let until = self.completion.ended.get().map_or_else(|| self.shared.now(), |(_, at)| *at);
        until.saturating_sub(self.completion.submitted_at)
    }

    fn drive(&self, now: Time, staying: bool) -> bool {
        self.link.as_ref().is_some_and(|link| link.drive(&self.shared, now, self.id, self.small, staying))
    }

    fn outcome(&self) -> Option<Result<T>> {
        if let Err(forked) = self.shared.origin.check() {
            return Some(Err(forked));
        }
        self.completion.ended.get().map(|(result, _)| result.as_ref().map(self.value).map_err(Clone::clone))
    }

    /// Leaves the transfer to the workers, who will wake `waker` when it ends.
    fn outcome_or_wake(&self, waker: &Waker) -> Option<Result<T>> {
        self.outcome().or_else(|| {
            lock(&self.completion.wakers).add(waker);
            self.link.iter().for_each(|link| link.release(&self.shared));
            self.outcome()
        })
    }
}

impl<T> Future for Transfer<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.outcome_or_wake(context.waker()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Clone for Transfer<T> {
    fn clone(&self) -> Self {
        let (shared, link, completion) = (Arc::clone(&self.shared), self.link.clone(), Arc::clone(&self.completion));
        Self { shared, link, completion, ..*self }
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self.link.as_ref().map_or(&self.shared.name, |link| &link.name);
        f.debug_struct("Transfer").field("peer", peer).field("ended", &self.completion.has_ended()).finish()
    }
}
