//! A client's lifetime: what it keeps alive, and how it closes before the interpreter does.

use std::sync::{Arc, Mutex, Weak};

use polyrail_store::{Master, Mount, Store};
use pyo3::prelude::*;

use super::registry::Registry;
use crate::lifetime::Core;
use crate::lock;

static OPEN: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

/// Shared by every Python object of one client. The last of them to go closes it.
pub struct Session {
    pub store: Store,
    pub registry: Registry,
    lent: Mutex<Option<Mount>>,
    embedded: Option<Master>,
    /// The engine, if it is a `polyrail.Engine`, which would otherwise close with its last Python object.
    _core: Option<Arc<Core>>,
}

impl Session {
    pub fn new(store: Store, lent: Option<Mount>, embedded: Option<Master>, core: Option<Arc<Core>>) -> Arc<Session> {
        let registry = Registry::default();
        let session = Arc::new(Session { store, registry, lent: Mutex::new(lent), embedded, _core: core });
        let mut open = lock(&OPEN);
        open.retain(|session| session.strong_count() > 0);
        open.push(Arc::downgrade(&session));
        session
    }

    pub fn close(&self, py: Python<'_>) {
        let lent = lock(&self.lent).take();
        py.detach(|| {
            self.store.close();
            drop(lent);
            self.embedded.iter().for_each(Master::stop);
        });
        self.registry.clear(py);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

/// Runs at exit, so that the master hears of it, and no peer reaches memory which is about to be freed.
#[pyfunction]
pub fn close_stores(py: Python<'_>) {
    let open = std::mem::take(&mut *lock(&OPEN));
    for session in open.iter().filter_map(Weak::upgrade) {
        session.close(py);
    }
}
