//! `polyrail.Batch`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::integers::{integer, integers};
use crate::region::{Region, RemoteRegion};

pub fn empty(write: bool) -> polyrail::Batch {
    if write { polyrail::Batch::write() } else { polyrail::Batch::read() }
}

/// Ranges to read or write as one transfer. It can be submitted any number of times.
#[pyclass(module = "polyrail")]
pub struct Batch {
    pub batch: polyrail::Batch,
    write: bool,
}

#[pymethods]
impl Batch {
    #[new]
    fn new(direction: &str) -> Result<Batch> {
        let write = match direction {
            "read" => false,
            "write" => true,
            _ => return Err(Error::invalid(format!("a batch is a \"read\" or a \"write\", not {direction:?}"))),
        };
        Ok(Batch { batch: empty(write), write })
    }

    /// Adds ranges. Offsets and lengths are in bytes: each is a number, or a list or array with one for each range.
    /// For `Engine.copy`, `remote` is a `Region` too.
    fn add(
        &mut self,
        local: &Region,
        local_offsets: Column,
        remote: &Bound<'_, PyAny>,
        remote_offsets: Column,
        lengths: Column,
    ) -> Result<()> {
        let local = local.local_end(self.write)?;
        let own;
        let remote = match (remote.cast::<RemoteRegion>(), remote.cast::<Region>()) {
            (Ok(remote), _) => &remote.get().0,
            (_, Ok(region)) => {
                own = region.get().local_end(!self.write)?.copy_descriptor();
                &own
            }
            _ => return Err(PyTypeError::new_err("the remote end must be a RemoteRegion or a Region").into()),
        };
        let counts: Vec<_> = [&local_offsets, &remote_offsets, &lengths].into_iter().filter_map(Column::len).collect();
        let count = counts.first().copied().unwrap_or(1);
        if counts.iter().any(|&other| other != count) {
            return Err(Error::invalid(format!("the lists of offsets and lengths differ in length: {counts:?}")));
        }
        let ranges =
            || (0..count).map(|i| (local_offsets.at(i) as usize, remote_offsets.at(i), lengths.at(i) as usize));
        let push_all = |batch: &mut polyrail::Batch| {
            ranges().try_for_each(|(near, far, len)| batch.push(local, near, remote, far, len))
        };
        // A trial run first, so that a bad range leaves the batch as it was.
        if count > 1 {
            push_all(&mut empty(self.write))?;
        }
        Ok(push_all(&mut self.batch)?)
    }

    /// How many ranges there are, after adjacent ones have merged.
    #[getter]
    fn ranges(&self) -> usize {
        self.batch.ranges()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.batch.bytes()
    }

    fn __repr__(&self) -> String {
        let direction = if self.write { "write" } else { "read" };
        format!("<polyrail.Batch to {direction} {} bytes in {} ranges>", self.nbytes(), self.ranges())
    }
}

enum Column {
    Same(u64),
    Each(Vec<u64>),
}

impl Column {
    fn len(&self) -> Option<usize> {
        match self {
            Column::Same(_) => None,
            Column::Each(values) => Some(values.len()),
        }
    }

    fn at(&self, index: usize) -> u64 {
        match self {
            Column::Same(value) => *value,
            Column::Each(values) => values[index],
        }
    }
}

impl FromPyObject<'_, '_> for Column {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Column> {
        if object.hasattr("__iter__")? {
            integers(&object).map(Column::Each)
        } else {
            integer(&object).map(Column::Same)
        }
    }
}
