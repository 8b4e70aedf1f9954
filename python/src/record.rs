//! The plain records that calls return.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

/// Builds one of the classes in `polyrail.records`.
pub fn record<'py>(py: Python<'py>, class: &str, fields: impl PyCallArgs<'py>) -> PyResult<Bound<'py, PyAny>> {
    py.import("polyrail.records")?.call_method1(class, fields)
}
