//! A client's lifetime: what it keeps alive, and how it closes before the interpreter does.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use polyrail::internal::lock;
use polyrail_store::{Master, Mount, Store, Unmounted};
use pyo3::prelude::*;

use super::draining::{Drain, while_dropping};
use super::registry::{Owner, Registry};
use crate::error::Result;
use crate::lifetime::Core;

static OPEN: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

/// Shared by every Python object of one client. The last of them to go closes it.
pub struct Session {
    pub store: Arc<Store>,
    pub registry: Registry,
    /// The longest that leaving drains, unless a call names another limit.
    pub drain: Duration,
    lent: Mutex<Option<Mount>>,
    /// Unmounts that Ctrl-C left running, with the owners of their memory.
    unfinished: Mutex<Vec<(Drain, Vec<Owner>)>>,
    embedded: Option<Master>,
    /// The engine, if it is a `polyrail.Engine`, which would otherwise close with its last Python object.
    core: Option<Arc<Core>>,
}

impl Session {
    pub fn new(
        store: Store,
        drain: Duration,
        lent: Option<Mount>,
        embedded: Option<Master>,
        core: Option<Arc<Core>>,
    ) -> Arc<Session> {
        if let Some(core) = &core {
            core.users.get_or_init(|| close_stores_on);
        }
        let session = Arc::new(Session {
            store: Arc::new(store),
            registry: Registry::default(),
            drain,
            lent: Mutex::new(lent),
            unfinished: Mutex::default(),
            embedded,
            core,
        });
        let mut open = lock(&OPEN);
        open.retain(|session| session.strong_count() > 0);
        open.push(Arc::downgrade(&session));
        session
    }

    pub fn keep_until_closed(&self, drain: Drain, owners: Vec<Owner>) {
        lock(&self.unfinished).push((drain, owners));
    }

    pub fn close(&self, py: Python<'_>, limit: Duration) -> Result<Unmounted> {
        Ok(close_together(py, &[(self, limit)])?.pop().unwrap_or_default())
    }

    /// Lets go of what the store needed while it was open.
    fn release(&self, py: Python<'_>) {
        let unfinished = std::mem::take(&mut *lock(&self.unfinished));
        for (drain, _owners) in unfinished {
            drain.join(py);
        }
        let lent = lock(&self.lent).take();
        py.detach(|| {
            drop(lent);
            self.embedded.iter().for_each(Master::stop);
        });
        self.registry.clear(py);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        while_dropping(|py| self.close(py, self.drain));
    }
}

/// Drains them all at once, so that none moves its objects to another, and each has its master until the end.
/// They are closed even if it raises.
fn close_together(py: Python<'_>, sessions: &[(&Session, Duration)]) -> Result<Vec<Unmounted>> {
    let mut drains = Vec::new();
    for &(session, limit) in sessions {
        let store = session.store.clone();
        drains.push(Drain::start(py, move || Ok(store.close_within(limit))));
    }
    let mut raised = None;
    let mut outcomes = Vec::new();
    for mut drain in drains {
        if let Some(outcome) = drain.wait(py, &mut raised) {
            outcomes.push(outcome);
            continue;
        }
        for (session, _) in sessions {
            py.detach(|| session.store.close_within(Duration::ZERO));
        }
        drain.join(py);
    }
    for (session, _) in sessions {
        session.release(py);
    }
    match raised {
        Some(error) => Err(error.into()),
        None => outcomes.into_iter().collect(),
    }
}

fn close_open(py: Python<'_>, is_chosen: impl Fn(&Session) -> bool) -> Result<()> {
    let open: Vec<_> = lock(&OPEN).iter().filter_map(Weak::upgrade).collect();
    let chosen = open.iter().filter(|session| is_chosen(session));
    let sessions: Vec<_> = chosen.map(|session| (&**session, session.drain)).collect();
    close_together(py, &sessions).map(drop)
}

/// Runs before an engine closes, since the stores that share it could move no object afterwards.
fn close_stores_on(py: Python<'_>, core: &Arc<Core>) -> Result<()> {
    close_open(py, |session| session.core.as_ref().is_some_and(|shared| Arc::ptr_eq(shared, core)))
}

/// Runs at exit, so that objects move to other holders, and no peer reaches memory which is about to be freed.
#[pyfunction]
pub fn close_stores(py: Python<'_>) -> Result<()> {
    close_open(py, |_| true)
}
