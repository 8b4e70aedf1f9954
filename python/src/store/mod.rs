//! `polyrail.Store`, and the native half of `mooncake.store`.

mod addresses;
mod arguments;
mod client;
mod codes;
mod draining;
mod mooncake;
mod mount;
mod registry;
mod session;
mod value;

pub use client::StoreClient;
pub use mooncake::MooncakeCalls;
pub use mount::Mount;
pub use session::close_stores;
pub use value::Value;

use pyo3::prelude::*;

use crate::error::Error;

impl From<polyrail_store::Error> for Error {
    fn from(error: polyrail_store::Error) -> Error {
        Error::Python(Python::attach(|py| exception(py, &error).map_or_else(|error| error, PyErr::from_value)))
    }
}

/// As for the engine, the class has the name of the kind.
fn exception<'py>(py: Python<'py>, error: &polyrail_store::Error) -> PyResult<Bound<'py, PyAny>> {
    let name = format!("{:?}Error", error.kind());
    let errors = py.import("polyrail.errors")?;
    errors.getattr(name).or_else(|_| errors.getattr("Error"))?.call1((error.to_string(),))
}
