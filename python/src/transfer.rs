//! `polyrail.Transfer`.

use std::sync::Arc;
use std::time::Duration;

use polyrail::ErrorKind;
use pyo3::prelude::*;

use crate::error::Result;
use crate::lifetime::Core;
use crate::wait;
use crate::watch::{Outcome, Watch};

/// Work in flight: wait for it, or `await` it. Dropping it lets it run on.
#[pyclass(frozen, generic, module = "polyrail")]
pub struct Transfer {
    core: Arc<Core>,
    work: Work,
}

#[derive(Clone)]
enum Work {
    Plain(polyrail::Transfer),
    Word(polyrail::Transfer<u64>),
}

impl Transfer {
    pub fn plain(core: &Arc<Core>, transfer: polyrail::Transfer) -> Transfer {
        Transfer { core: core.clone(), work: Work::Plain(transfer) }
    }

    pub fn word(core: &Arc<Core>, transfer: polyrail::Transfer<u64>) -> Transfer {
        Transfer { core: core.clone(), work: Work::Word(transfer) }
    }

    fn step(&self, time: Duration) -> Option<polyrail::Result<Outcome>> {
        match &self.work {
            Work::Plain(transfer) => Some(transfer.wait_for(time)?.map(|()| Outcome::Nothing)),
            Work::Word(transfer) => Some(transfer.wait_for(time)?.map(Outcome::Word)),
        }
    }
}

#[pymethods]
impl Transfer {
    /// Blocks until the transfer ends, and raises if it failed.
    fn wait(&self, py: Python<'_>) -> Result<Outcome> {
        Ok(wait::until(py, |time| self.step(time))??)
    }

    /// Whether it has ended, well or not, after waiting at most `timeout` seconds.
    #[pyo3(signature = (timeout=0.0))]
    fn ended(&self, py: Python<'_>, timeout: f64) -> Result<bool> {
        Ok(wait::within(py, wait::duration(timeout)?, |time| self.step(time))?.is_some())
    }

    /// Ends the transfer, and says whether that stopped it. Local memory is not written afterwards.
    fn cancel(&self, py: Python<'_>) -> bool {
        let error = py.detach(|| match &self.work {
            Work::Plain(transfer) => transfer.cancel().err(),
            Work::Word(transfer) => transfer.cancel().err(),
        });
        error.is_some_and(|error| error.kind() == ErrorKind::Cancelled)
    }

    /// Seconds from its start to its end, or to now.
    #[getter]
    fn elapsed(&self) -> f64 {
        match &self.work {
            Work::Plain(transfer) => transfer.elapsed().as_secs_f64(),
            Work::Word(transfer) => transfer.elapsed().as_secs_f64(),
        }
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let work = this.get().work.clone();
        let watch = Watch::new(&this.get().core, async move {
            match work {
                Work::Plain(transfer) => transfer.await.map(|()| Outcome::Nothing),
                Work::Word(transfer) => transfer.await.map(Outcome::Word),
            }
        });
        let coroutine = this.py().import("polyrail._aio")?.call_method1("outcome", (watch, this.getattr("cancel")?))?;
        coroutine.call_method0("__await__")
    }
}
