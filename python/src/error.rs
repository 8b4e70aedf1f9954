//! Errors, on their way to becoming the exceptions of `polyrail.errors`.

use polyrail::{Effect, ErrorKind};
use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Error>;

/// Can be made and inspected without the GIL.
pub enum Error {
    Polyrail { kind: ErrorKind, effect: Effect, message: String },
    Python(PyErr),
}

impl Error {
    /// A request turned down before anything moved.
    pub fn refused(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error::Polyrail { kind, effect: Effect::Untouched, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Error {
        Error::refused(ErrorKind::Invalid, message)
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Error {
        match self {
            &Error::Polyrail { kind, effect, ref message } => {
                Error::Polyrail { kind, effect, message: message.clone() }
            }
            Error::Python(error) => Error::Python(error.clone_ref(py)),
        }
    }
}

impl From<polyrail::Error> for Error {
    fn from(error: polyrail::Error) -> Error {
        Error::Polyrail { kind: error.kind(), effect: error.effect(), message: error.to_string() }
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Error {
        Error::Python(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> PyErr {
        match error {
            Error::Python(error) => error,
            Error::Polyrail { kind, effect, message } => {
                Python::attach(|py| exception(py, kind, effect, &message).map_or_else(|e| e, PyErr::from_value))
            }
        }
    }
}

fn exception<'py>(py: Python<'py>, kind: ErrorKind, effect: Effect, message: &str) -> PyResult<Bound<'py, PyAny>> {
    let errors = py.import("polyrail.errors")?;
    let class = errors.getattr(format!("{kind:?}Error")).or_else(|_| errors.getattr("Error"))?;
    let exception = class.call1((message,))?;
    let effect = match effect {
        Effect::Untouched => "untouched",
        Effect::Partial => "partial",
        Effect::Unknown => "unknown",
    };
    exception.setattr("effect", effect)?;
    Ok(exception)
}
