//! Columns of addresses, lengths and indices, read with no Python call per item.

use std::fmt::Display;

use pyo3::buffer::{Element, PyUntypedBuffer};
use pyo3::exceptions::PyOverflowError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::error::{Error, Result};

/// Reads a list, an integer array of any shape (row by row) or any other iterable.
pub fn integers(column: &Bound<'_, PyAny>) -> Result<Vec<u64>> {
    let mut values = Vec::new();
    append(column, &mut values)?;
    Ok(values)
}

/// The same, onto the end of `values`. Gives how many there were.
pub fn append(column: &Bound<'_, PyAny>, values: &mut Vec<u64>) -> Result<usize> {
    let before = values.len();
    if let Ok(list) = column.cast::<PyList>() {
        append_list(list, values)?;
    } else if let Ok(tuple) = column.cast::<PyTuple>() {
        tuple.iter_borrowed().try_for_each(|item| integer(&item).map(|value| values.push(value)))?;
    } else if let Some(appended) = append_array(column, values) {
        appended?;
    } else {
        column.try_iter()?.try_for_each(|item| integer(&item?).map(|value| values.push(value)))?;
    }
    Ok(values.len() - before)
}

pub fn integer(item: &Bound<'_, PyAny>) -> Result<u64> {
    // SAFETY: `item` is alive.
    if let Some(value) = unsafe { plain_integer(item.py(), item.as_ptr()) } {
        return Ok(value);
    }
    item.extract().map_err(|error: PyErr| match error.is_instance_of::<PyOverflowError>(item.py()) {
        true => out_of_range(item),
        false => error.into(),
    })
}

/// Several times quicker than `extract`, for the usual case of an `int` in range.
///
/// # Safety
/// `item` is a live object, or null with an exception set.
#[inline]
unsafe fn plain_integer(py: Python<'_>, item: *mut ffi::PyObject) -> Option<u64> {
    // SAFETY: the call checks for null and for the type, and runs no Python code.
    let value = unsafe { ffi::PyLong_AsSize_t(item) };
    (value != usize::MAX || PyErr::take(py).is_none()).then_some(value as u64)
}

fn append_list(list: &Bound<'_, PyList>, values: &mut Vec<u64>) -> Result<()> {
    let len = list.len();
    values.reserve(len);
    for index in 0..len {
        // SAFETY: the list keeps the item alive while we hold the GIL, and checks the index.
        let plain = unsafe { plain_integer(list.py(), ffi::PyList_GetItem(list.as_ptr(), index as isize)) };
        values.push(match plain {
            Some(value) => value,
            None => integer(&list.get_item(index)?)?,
        });
    }
    Ok(())
}

/// `None` if it is not an array of native 32-bit or 64-bit integers.
fn append_array(column: &Bound<'_, PyAny>, values: &mut Vec<u64>) -> Option<Result<()>> {
    fn typed<T>(py: Python<'_>, buffer: &PyUntypedBuffer, values: &mut Vec<u64>) -> Option<Result<()>>
    where
        T: Element + Display + TryInto<u64>,
    {
        let items = buffer.as_typed::<T>().ok()?.to_vec(py).ok()?;
        values.reserve(items.len());
        Some(
            items
                .into_iter()
                .try_for_each(|item| item.try_into().map(|value| values.push(value)).map_err(|_| out_of_range(item))),
        )
    }

    let py = column.py();
    let buffer = PyUntypedBuffer::get(column).ok().filter(|buffer| !buffer.format().to_bytes().starts_with(b">"))?;
    typed::<u64>(py, &buffer, values)
        .or_else(|| typed::<i64>(py, &buffer, values))
        .or_else(|| typed::<i32>(py, &buffer, values))
        .or_else(|| typed::<u32>(py, &buffer, values))
}

fn out_of_range(value: impl Display) -> Error {
    Error::invalid(format!("{value} is not a valid address, offset, length or index"))
}
