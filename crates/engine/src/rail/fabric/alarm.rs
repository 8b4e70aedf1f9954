//! Waking a worker for an endpoint: by the library's descriptor, and by a timer for what that does not show.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::base::fork::Unshared;
use crate::base::poller::{Key, Poller, Source};

/// It must be dropped before the endpoint whose descriptor it watches.
pub(super) struct Alarm {
    poller: Arc<Poller>,
    timer: (Key, Unshared<OwnedFd>),
    rings_at: Option<Instant>,
    watched: Option<(Key, BorrowedFd<'static>)>,
    armed: bool,
}

impl Alarm {
    /// # Safety
    /// The descriptor must stay open until this is dropped.
    pub unsafe fn new(poller: &Arc<Poller>, source: Source, descriptor: Option<RawFd>) -> io::Result<Self> {
        let timer = Unshared::new(rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?);
        let timer = (poller.listen(&timer, source.clone())?, timer);
        let mut alarm = Self { poller: Arc::clone(poller), timer, rings_at: None, watched: None, armed: true };
        if let Some(descriptor) = descriptor {
            // SAFETY: the caller vouches for it.
            let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
            alarm.watched = Some((poller.listen(&descriptor, source)?, descriptor));
        }
        Ok(alarm)
    }

    /// The poller has reported one of the two.
    pub fn rang(&mut self, key: Key) {
        if key == self.timer.0 { self.rings_at = None } else { self.armed = false }
    }

    /// Watches the library's descriptor. Returns whether there is one.
    pub fn arm(&mut self) -> bool {
        if let Some((key, descriptor)) = self.watched.filter(|_| !self.armed) {
            self.poller.listen_again(key, &descriptor);
            self.armed = true;
        }
        self.watched.is_some()
    }

    pub fn ring_within(&mut self, wait: Duration) {
        let at = Instant::now() + wait;
        if self.rings_at.is_none_or(|rings_at| at < rings_at) {
            // Zero would switch it off.
            let it_value = Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos().max(1).into() };
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            _ = rustix::time::timerfd_settime(&self.timer.1, TimerfdTimerFlags::empty(), &setting);
            self.poller.listen_again(self.timer.0, &self.timer.1);
            self.rings_at = Some(at);
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.poller.remove(self.timer.0, &self.timer.1);
        self.watched.inspect(|(key, descriptor)| self.poller.remove(*key, descriptor));
    }
}
