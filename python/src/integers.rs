//! Columns of addresses, lengths and indices, read with no Python call per item.

use std::fmt::Display;

use pyo3::buffer::{Element, PyUntypedBuffer};
use pyo3::exceptions::PyOverflowError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyTuple};

use crate::error::{Error, Result};

/// Reads a list, an integer array of any shape (row by row) or any other iterable.
pub fn integers(column: &Bound<'_, PyAny>) -> Result<Vec<u64>> {
    if let Ok(list) = column.cast::<PyList>() {
        return from_items(list.iter());
    }
    if let Ok(tuple) = column.cast::<PyTuple>() {
        return from_items(tuple.iter());
    }
    if let Ok(buffer) = PyUntypedBuffer::get(column)
        && !buffer.format().to_bytes().starts_with(b">")
    {
        let py = column.py();
        let values = from_array::<u64>(py, &buffer)
            .or_else(|| from_array::<i64>(py, &buffer))
            .or_else(|| from_array::<i32>(py, &buffer))
            .or_else(|| from_array::<u32>(py, &buffer));
        if let Some(values) = values {
            return values;
        }
    }
    column.try_iter()?.map(|item| integer(&item?)).collect()
}

pub fn integer(item: &Bound<'_, PyAny>) -> Result<u64> {
    if item.is_exact_instance_of::<PyInt>() {
        // SAFETY: `item` is a live int. This is several times quicker than the conversion that `extract` uses.
        let value = unsafe { ffi::PyLong_AsSize_t(item.as_ptr()) };
        if value != usize::MAX || PyErr::take(item.py()).is_none() {
            return Ok(value as u64);
        }
    }
    item.extract().map_err(|error: PyErr| match error.is_instance_of::<PyOverflowError>(item.py()) {
        true => out_of_range(item),
        false => error.into(),
    })
}

fn from_items<'py>(items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>) -> Result<Vec<u64>> {
    let mut values = Vec::with_capacity(items.len());
    for item in items {
        values.push(integer(&item)?);
    }
    Ok(values)
}

/// `None` if the array's items are not `T`s.
fn from_array<T>(py: Python<'_>, buffer: &PyUntypedBuffer) -> Option<Result<Vec<u64>>>
where
    T: Element + Display + TryInto<u64>,
{
    let items = buffer.as_typed::<T>().ok()?.to_vec(py).ok()?;
    Some(items.into_iter().map(|item| item.try_into().map_err(|_| out_of_range(item))).collect())
}

fn out_of_range(value: impl Display) -> Error {
    Error::invalid(format!("{value} is not a valid address, offset, length or index"))
}
