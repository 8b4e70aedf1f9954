//! Blocking without the GIL, in a way that Ctrl-C interrupts.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::{Error, Result};

/// How long a wait goes without running Python's signal handlers.
pub const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Longer than any process lives, yet safe to add to an `Instant`.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

pub fn duration(seconds: f64) -> Result<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::from_secs_f64(seconds.min(LONGEST.as_secs_f64())))
    } else {
        Err(Error::invalid(format!("a timeout must be zero or more seconds, not {seconds}")))
    }
}

/// Repeats `step`, which blocks for at most the time it is given, until it has a value or `limit` has passed.
pub fn within<T: Send>(
    py: Python<'_>,
    limit: Duration,
    mut step: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let start = Instant::now();
    let mut left = limit;
    loop {
        if let Some(value) = py.detach(|| step(left.min(SIGNAL_CHECK))) {
            return Ok(Some(value));
        }
        py.check_signals()?;
        left = limit.saturating_sub(start.elapsed());
        if left.is_zero() {
            return Ok(None);
        }
    }
}

/// Repeats `step`, which blocks for at most the time it is given, until it has a value.
pub fn until<T: Send>(py: Python<'_>, mut step: impl FnMut(Duration) -> Option<T> + Send) -> PyResult<T> {
    loop {
        if let Some(value) = py.detach(|| step(SIGNAL_CHECK)) {
            return Ok(value);
        }
        py.check_signals()?;
    }
}

/// Runs a call that cannot be waited for in steps on a thread of its own, which an interrupt leaves behind.
pub fn aside<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> polyrail::Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .name("polyrail-call".into())
        .spawn(move || drop(sender.send(call())))
        .map_err(PyErr::from)?;
    let answer = until(py, move |step| match receiver.recv_timeout(step) {
        Err(RecvTimeoutError::Timeout) => None,
        answer => Some(answer),
    })?;
    Ok(answer.map_err(|_| PyRuntimeError::new_err("the engine panicked"))??)
}
