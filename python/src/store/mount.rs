//! `polyrail.Mount`.

use std::sync::{Arc, Mutex};

use polyrail::{ErrorKind, Rights};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use super::arguments;
use super::session::Session;
use crate::engine::record;
use crate::error::{Error, Result};
use crate::lock;
use crate::memory::{Memory, register};

/// Memory lent to the store. Dropping it unmounts at once, without moving its objects.
#[pyclass(frozen, weakref, module = "polyrail")]
pub struct Mount {
    lent: Mutex<Option<Lent>>,
    len: usize,
    session: Arc<Session>,
}

/// Dropped in this order, so the owner outlives the mount.
struct Lent {
    mount: polyrail_store::Mount,
    owner: Box<dyn Send + Sync>,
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
        let (mounts, _owners): (Vec<_>, Vec<_>) = lent.map(|lent| (lent.mount, lent.owner)).unzip();
        let unmounted = py.detach(|| polyrail_store::Mount::unmount_all(mounts))?;
        Ok(record(py, "Unmounted", (unmounted.moved, unmounted.lost, unmounted.lost_keys))?)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let lent = lock(&self.lent).take();
        if let Some(Lent { mount, owner }) = lent {
            let mut mount = Some(mount);
            Python::try_attach(|py| py.detach(|| drop(mount.take())));
            drop((mount, owner));
        }
    }
}

#[pymethods]
impl Mount {
    /// Moves its objects to other mounts, releases the memory, and says what did not fit.
    fn unmount<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Mount::unmount_all(py, &self.session, &[self])
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.unmount(_exception.py()).map(drop)
    }

    fn __repr__(&self) -> String {
        format!("<polyrail.Mount of {:?}, {} bytes>", self.session.store.name(), self.len)
    }
}
