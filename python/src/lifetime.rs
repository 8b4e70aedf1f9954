//! An engine's lifetime: what it keeps alive, and how it closes before the interpreter does.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use polyrail::ErrorKind;
use polyrail::internal::lock;
use pyo3::prelude::*;

use crate::error::Result;

/// How long closing waits for notifications that nobody else is waiting for.
const LINGER: Duration = Duration::from_secs(1);

static OPEN: Mutex<Vec<Weak<Core>>> = Mutex::new(Vec::new());

/// Shared by every Python object of one engine. The last of them to go closes it.
pub struct Core {
    pub engine: Arc<polyrail::Engine>,
    registered: Mutex<HashMap<u64, Registered>>,
    unawaited: Mutex<VecDeque<polyrail::Transfer>>,
    /// Set by whatever shares the engine and must close before it does.
    pub users: OnceLock<CloseUsers>,
}

type CloseUsers = fn(Python<'_>, &Arc<Core>) -> Result<()>;

/// Dropped in this order, so the owner outlives the region.
struct Registered {
    _region: Arc<polyrail::Region>,
    _owner: Box<dyn Send + Sync>,
}

impl Core {
    pub fn new(engine: polyrail::Engine) -> Arc<Core> {
        let core = Arc::new(Core {
            engine: Arc::new(engine),
            registered: <_>::default(),
            unawaited: <_>::default(),
            users: OnceLock::new(),
        });
        let mut open = lock(&OPEN);
        open.retain(|core| core.strong_count() > 0);
        open.push(Arc::downgrade(&core));
        core
    }

    /// Keeps `region` registered, and `owner` alive, until `deregister` or `close`.
    pub fn keep(&self, region: &Arc<polyrail::Region>, owner: Box<dyn Send + Sync>) {
        let registered = Registered { _region: region.clone(), _owner: owner };
        // Dropping an earlier owner runs Python code, so it happens outside the lock.
        let replaced = lock(&self.registered).insert(region.descriptor().id(), registered);
        drop(replaced);
    }

    pub fn deregister(&self, py: Python<'_>, region: &polyrail::Region) -> Result<()> {
        match py.detach(|| region.revoke()) {
            Err(error) if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::Forked) => return Err(error.into()),
            _ => {}
        }
        // Dropping an owner runs Python code, so it happens outside the lock.
        let removed = lock(&self.registered).remove(&region.descriptor().id());
        drop(removed);
        Ok(())
    }

    /// Starts a notification that nobody will wait for. Its failure is logged.
    pub fn send_unawaited(
        &self,
        py: Python<'_>,
        send: impl FnOnce() -> polyrail::Result<polyrail::Transfer> + Send,
    ) -> Result<()> {
        let mut unawaited = std::mem::take(&mut *lock(&self.unawaited));
        let sent = py.detach(|| {
            let sent = send().map(|notification| unawaited.push_back(notification));
            while let Some(outcome) = unawaited.front().and_then(polyrail::Transfer::test) {
                report(outcome);
                unawaited.pop_front();
            }
            sent
        });
        let mut shared = lock(&self.unawaited);
        unawaited.append(&mut shared);
        *shared = unawaited;
        Ok(sent?)
    }

    pub fn close_users(self: &Arc<Self>, py: Python<'_>) -> Result<()> {
        self.users.get().map_or(Ok(()), |close| close(py, self))
    }

    pub fn close(&self, py: Python<'_>) {
        let unawaited = std::mem::take(&mut *lock(&self.unawaited));
        py.detach(|| {
            let deadline = Instant::now() + LINGER;
            for notification in unawaited {
                let left = deadline.saturating_duration_since(Instant::now());
                match notification.wait_for(left) {
                    Some(outcome) => report(outcome),
                    None => log::warn!("closing with a notification still unconfirmed"),
                }
            }
            self.engine.close();
        });
        let registered = std::mem::take(&mut *lock(&self.registered));
        drop(registered);
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if Python::try_attach(|py| self.close(py)).is_none() {
            self.engine.close();
        }
    }
}

fn report(outcome: polyrail::Result<()>) {
    match outcome {
        Err(error) if error.kind() != ErrorKind::Forked => log::warn!("a notification failed: {error}"),
        _ => {}
    }
}

/// Runs at exit, so that no peer reaches memory which the interpreter is about to free.
#[pyfunction]
pub fn close_all(py: Python<'_>) {
    let open = std::mem::take(&mut *lock(&OPEN));
    for core in open.iter().filter_map(Weak::upgrade) {
        core.close(py);
    }
}
