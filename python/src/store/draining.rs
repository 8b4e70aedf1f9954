//! Waiting for a drain, which runs on another thread so that this one can run Python's signal handlers.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use polyrail_store::Unmounted;
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::record::record;
use crate::wait::SIGNAL_CHECK;

type Outcome = polyrail_store::Result<Unmounted>;

pub struct Drain(Receiver<Outcome>);

impl Drain {
    /// Without a thread to spare, `call` runs here, and cannot be interrupted.
    pub fn start(py: Python<'_>, call: impl FnOnce() -> Outcome + Send + 'static) -> Drain {
        let (finish, finished) = mpsc::channel();
        let run = move || drop(finish.send(call()));
        let (hand_over, handed_over) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::Builder::new().name("polyrail-drain".into());
        // A thread that failed to start has dropped its receiver, so the call comes back.
        drop(thread.spawn(move || handed_over.recv().map(|run| run())));
        if let Err(mpsc::SendError(run)) = hand_over.send(Box::new(run)) {
            py.detach(run);
        }
        Drain(finished)
    }

    /// Waits for the outcome, or gives `None` on Ctrl-C. `raised` gets what a signal handler raises.
    ///
    /// Any other exception, such as the `SystemExit` of a handler for SIGTERM, asks for an orderly exit, so the wait
    /// goes on.
    pub fn wait(&mut self, py: Python<'_>, raised: &mut Option<PyErr>) -> Option<Result<Unmounted>> {
        loop {
            let receiver = &mut self.0;
            match py.detach(move || receiver.recv_timeout(SIGNAL_CHECK)) {
                Ok(outcome) => return Some(outcome.map_err(Error::from)),
                Err(RecvTimeoutError::Disconnected) => {
                    return Some(Err(PyRuntimeError::new_err("the store panicked").into()));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Err(error) = py.check_signals() {
                let is_ctrl_c = error.is_instance_of::<PyKeyboardInterrupt>(py);
                *raised = Some(error);
                if is_ctrl_c {
                    return None;
                }
            }
        }
    }

    /// Waits without running signal handlers, for a drain that has been cut short.
    pub fn join(self, py: Python<'_>) {
        py.detach(move || drop(self.0.recv()));
    }
}

/// Runs a drain for an object that is being dropped, which may happen while an exception is on its way up.
pub fn while_dropping(drain: impl FnOnce(Python<'_>) -> Result<Unmounted>) {
    Python::try_attach(|py| {
        let rising = PyErr::take(py);
        match drain(py).map_err(PyErr::from) {
            // Nothing can be raised from here, so Ctrl-C is delivered again.
            // SAFETY: it may be called at any time.
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => unsafe { ffi::PyErr_SetInterrupt() },
            Err(error) => error.write_unraisable(py, None),
            Ok(_) => {}
        }
        if let Some(rising) = rising {
            rising.restore(py);
        }
    });
}

/// Builds a `polyrail.Unmounted`.
pub fn unmounted_record(py: Python<'_>, unmounted: Unmounted) -> Result<Bound<'_, PyAny>> {
    let Unmounted { moved, lost, lost_keys, lost_pinned, stranded_pinned, .. } = unmounted;
    Ok(record(py, "Unmounted", (moved, lost, lost_keys, lost_pinned, stranded_pinned))?)
}
