//! The bridge to `asyncio`. Engine threads wake an event loop through a descriptor, and never take the GIL.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use polyrail::internal::lock;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::Result;
use crate::lifetime::Core;
use crate::record::record;

/// What a wait can give.
pub enum Outcome {
    Nothing,
    Word(u64),
    Notification(polyrail::Notification),
}

impl<'py> IntoPyObject<'py> for Outcome {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Outcome::Nothing => Ok(py.None().into_bound(py)),
            Outcome::Word(word) => word.into_bound_py_any(py),
            Outcome::Notification(note) => record(py, "Notification", (note.sender, note.incarnation, note.message)),
        }
    }
}

/// One for each event loop: its descriptor is readable while some watch should be polled again.
#[pyclass(frozen, module = "polyrail._native")]
pub struct Bell(Arc<Rings>);

struct Rings {
    event: File,
    tokens: Mutex<Vec<u64>>,
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Bell> {
        // SAFETY: the call takes no pointer.
        let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if descriptor < 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let event = unsafe { File::from_raw_fd(descriptor) };
        Ok(Bell(Arc::new(Rings { event, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    /// The tokens that have rung since the last call.
    fn take(&self) -> Vec<u64> {
        // Fails only when nothing has rung.
        let _ = (&self.0.event).read(&mut [0; 8]);
        std::mem::take(&mut lock(&self.0.tokens))
    }
}

struct Ringer {
    rings: Arc<Rings>,
    token: u64,
}

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        lock(&self.rings.tokens).push(self.token);
        // Fails only when the counter is full, and then the descriptor is readable already.
        let _ = (&self.rings.event).write(&1u64.to_ne_bytes());
    }
}

type Pending = Pin<Box<dyn Future<Output = polyrail::Result<Outcome>> + Send>>;

/// A Rust future for Python to poll.
#[pyclass(module = "polyrail._native")]
pub struct Watch {
    // The mutex only makes the class `Sync`.
    future: Mutex<Pending>,
    _core: Arc<Core>,
}

impl Watch {
    pub fn new(core: &Arc<Core>, future: impl Future<Output = polyrail::Result<Outcome>> + Send + 'static) -> Watch {
        Watch { future: Mutex::new(Box::pin(future)), _core: core.clone() }
    }
}

#[pymethods]
impl Watch {
    /// The outcome, in a tuple; or `None`, and then `token` rings when it is worth polling again.
    fn poll(&mut self, py: Python<'_>, bell: &Bell, token: u64) -> Result<Option<(Outcome,)>> {
        let waker = Waker::from(Arc::new(Ringer { rings: bell.0.clone(), token }));
        let future = self.future.get_mut().unwrap_or_else(PoisonError::into_inner);
        match py.detach(|| future.as_mut().poll(&mut Context::from_waker(&waker))) {
            Poll::Ready(outcome) => Ok(Some((outcome?,))),
            Poll::Pending => Ok(None),
        }
    }
}
