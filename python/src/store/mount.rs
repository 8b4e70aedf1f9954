//! `polyrail.Mount`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use polyrail::internal::lock;
use polyrail::{ErrorKind, Rights};
use polyrail_store::Unmounted;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use super::arguments;
use super::draining::{Drain, unmounted_record, while_dropping};
use super::registry::Owner;
use super::session::Session;
use crate::error::{Error, Result};
use crate::memory::{Memory, register};
use crate::wait;

/// Memory lent to the store. Dropping it moves its objects to other mounts, and takes the memory back.
#[pyclass(frozen, weakref, module = "polyrail")]
pub struct Mount {
    lent: Mutex<Option<Lent>>,
    len: usize,
    session: Arc<Session>,
}

/// Dropped in this order, so the owner outlives the mount.
struct Lent {
    mount: polyrail_store::Mount,
    owner: Owner,
}

impl Mount {
    /// `memory` is a size to allocate, or an object to lend.
    pub fn new(session: &Arc<Session>, memory: &Bound<'_, PyAny>) -> Result<Mount> {
        let (py, store) = (memory.py(), &session.store);
        // A NumPy integer is also a buffer, but has no length.
        let is_size = memory.is_instance_of::<PyString>() || (memory.hasattr("__index__")? && memory.len().is_err());
        if !is_size {
            return Mount::lend(py, session, Memory::held(memory)?);
        }
        let len = arguments::size(memory)?;
        Ok(Mount::of(session, Lent { mount: py.detach(|| store.mount(len))?, owner: Box::new(()) }))
    }

    pub fn lend(py: Python<'_>, session: &Arc<Session>, memory: Memory) -> Result<Mount> {
        let (store, Memory { address, len, gpu, writable, owner }) = (&session.store, memory);
        if !writable {
            return Err(Error::refused(ErrorKind::Denied, "read-only memory cannot be mounted"));
        }
        let mount = py.detach(|| {
            // SAFETY: `owner` keeps the memory in place, and outlives the mount, which owns the region.
            store.mount_region(unsafe { register(store.engine(), gpu, address, len, Rights::Read) }?)
        })?;
        Ok(Mount::of(session, Lent { mount, owner }))
    }

    fn of(session: &Arc<Session>, lent: Lent) -> Mount {
        Mount { len: lent.mount.len(), lent: Mutex::new(Some(lent)), session: session.clone() }
    }

    /// Unmounts those that are still mounted, and moves nothing from one of them to another.
    pub fn unmount_all<'py>(py: Python<'py>, session: &Arc<Session>, mounts: &[&Mount]) -> Result<Bound<'py, PyAny>> {
        if mounts.iter().any(|mount| !Arc::ptr_eq(&mount.session, session)) {
            return Err(Error::invalid("the mount belongs to another Store"));
        }
        let lent = mounts.iter().filter_map(|mount| lock(&mount.lent).take());
        let (mounts, owners): (Vec<_>, Vec<_>) = lent.map(|lent| (lent.mount, lent.owner)).unzip();
        let drain = Drain::start(py, move || polyrail_store::Mount::unmount_all(mounts));
        unmounted_record(py, finish(py, session, drain, owners)?)
    }

    fn unmount_within(&self, py: Python<'_>, limit: Duration) -> Result<Unmounted> {
        let lent = lock(&self.lent).take();
        let Some(Lent { mount, owner }) = lent else { return Ok(Unmounted::default()) };
        let drain = Drain::start(py, move || mount.unmount_within(limit));
        finish(py, &self.session, drain, vec![owner])
    }
}

/// Only closing the store cuts an unmount short, so after Ctrl-C it runs on, and its memory must stay.
fn finish(py: Python<'_>, session: &Session, mut drain: Drain, owners: Vec<Owner>) -> Result<Unmounted> {
    let mut raised = None;
    let outcome = drain.wait(py, &mut raised);
    if outcome.is_none() {
        session.keep_until_closed(drain, owners);
    }
    match raised {
        Some(error) => Err(error.into()),
        None => outcome.unwrap_or_else(|| Ok(Unmounted::default())),
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        while_dropping(|py| {
            let lent = lock(&self.lent).take();
            let Some(Lent { mount, owner }) = lent else { return Ok(Unmounted::default()) };
            // The store's own handle drains when it is dropped, and logs what it loses.
            let drain = Drain::start(py, move || {
                drop(mount);
                Ok(Unmounted::default())
            });
            finish(py, &self.session, drain, vec![owner])
        });
    }
}

#[pymethods]
impl Mount {
    /// Moves its objects to other mounts, for at most `drain` seconds if that is given, and releases the memory.
    #[pyo3(signature = (*, drain=None))]
    fn unmount<'py>(&self, py: Python<'py>, drain: Option<f64>) -> Result<Bound<'py, PyAny>> {
        match drain {
            Some(seconds) => unmounted_record(py, self.unmount_within(py, wait::duration(seconds)?)?),
            None => Mount::unmount_all(py, &self.session, &[self]),
        }
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.unmount_within(_exception.py(), self.session.drain).map(drop)
    }

    fn __repr__(&self) -> String {
        format!("<polyrail.Mount of {:?}, {} bytes>", self.session.store.name(), self.len)
    }
}
