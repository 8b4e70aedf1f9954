//! Starting threads, waiting for them, and asking them to stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::thread::{Builder, Scope, Thread};
use std::time::Duration;

use polyrail::internal::without_signals;

use super::error::{Context, Error, Result};

/// Asked now and then during a long wait. Its error ends the wait.
pub type Check<'a> = &'a mut dyn FnMut() -> Result<()>;

/// The longest that a wait goes without its [`Check`].
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Starts a thread that nobody joins, and that takes none of the application's signals.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let handle = without_signals(|| Builder::new().name(name.into()).spawn(run));
    Ok(handle.about(|| "cannot start a thread")?.thread().clone())
}

pub fn spawn_in<'s>(scope: &'s Scope<'s, '_>, name: &str, run: impl FnOnce() + Send + 's) -> Result<()> {
    let handle = without_signals(|| Builder::new().name(name.into()).spawn_scoped(scope, run));
    handle.map(drop).about(|| "cannot start a thread")
}

/// Waits until `is_ready` or for `limit`, whichever comes first.
pub fn wait_until<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    limit: Duration,
    mut is_ready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    changed.wait_timeout_while(guard, limit, |state| !is_ready(state)).unwrap_or_else(PoisonError::into_inner).0
}

/// Tells helper threads that their work is no longer wanted.
#[derive(Clone, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn request(&self) {
        self.0.store(true, Ordering::Release);
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_requested() { Err(Error::interrupted()) } else { Ok(()) }
    }
}

/// Requests the stop when it is dropped.
#[derive(Default)]
pub struct StopOnDrop(pub Stop);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.request();
    }
}
