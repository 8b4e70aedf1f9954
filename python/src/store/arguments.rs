//! Keys, values and options, read with no Python call per item.

use polyrail::ErrorKind;
use polyrail_store::{Pin, PutOptions};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use crate::error::{Error, Result};
use crate::integers::integer;
use crate::memory::Memory;

const PINS: [(&str, Pin); 3] = [("none", Pin::None), ("soft", Pin::Soft), ("hard", Pin::Hard)];

/// Converts each item of a list, or of any other iterable that is not a string.
pub fn each<'py, T>(
    items: &Bound<'py, PyAny>,
    mut convert: impl FnMut(&Bound<'py, PyAny>) -> Result<T>,
) -> Result<Vec<T>> {
    if let Ok(list) = items.cast::<PyList>() {
        let mut converted = Vec::with_capacity(list.len());
        for item in list {
            converted.push(convert(&item)?);
        }
        return Ok(converted);
    }
    if items.is_instance_of::<PyString>() || items.is_instance_of::<PyBytes>() {
        return Err(PyTypeError::new_err("expected a list, not a single string").into());
    }
    items.try_iter()?.map(|item| convert(&item?)).collect()
}

/// Each is text, or its UTF-8 bytes.
pub fn keys(keys: &Bound<'_, PyAny>) -> Result<Vec<PyBackedStr>> {
    each(keys, |key| match key.cast::<PyString>() {
        Ok(text) => Ok(text.clone().try_into()?),
        Err(_) if key.is_instance_of::<PyBytes>() => Ok(PyString::from_encoded_object(key, None, None)?.try_into()?),
        Err(_) => Err(PyTypeError::new_err(format!("a key is a str, not {}", key.get_type().name()?)).into()),
    })
}

/// A buffer, an array or a tensor, or a list or tuple of them.
pub fn parts(value: &Bound<'_, PyAny>) -> Result<Vec<Memory>> {
    let is_several = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    if is_several { each(value, Memory::of) } else { Ok(vec![Memory::of(value)?]) }
}

/// Refuses memory that a get could not fill.
pub fn check_targets(targets: &[Vec<Memory>]) -> Result<()> {
    let mut parts: Vec<_> = targets.iter().flatten().filter(|part| part.len > 0).collect();
    if parts.iter().any(|part| !part.writable) {
        return Err(Error::refused(ErrorKind::Denied, "the destination of the get is read-only memory"));
    }
    parts.sort_unstable_by_key(|part| part.address);
    match parts.windows(2).any(|pair| pair[0].address + pair[0].len > pair[1].address) {
        true => Err(Error::invalid("the destinations of the get overlap")),
        false => Ok(()),
    }
}

pub fn one_for_each_key(keys: usize, items: usize) -> Result<()> {
    if keys == items { Ok(()) } else { Err(Error::invalid(format!("there are {keys} keys, but {items} values"))) }
}

/// Without `pin`, a value that replaces another keeps that one's pin.
pub fn put_options(replicas: usize, pin: Option<&str>, prefer: Vec<String>, replace: bool) -> Result<PutOptions> {
    let mut options = PutOptions::default();
    options.replicas = replicas;
    options.prefer = prefer;
    options.replace = replace;
    if let Some(pin) = pin {
        let Some(&(_, named)) = PINS.iter().find(|(name, _)| *name == pin) else {
            return Err(Error::invalid(format!("a pin is \"soft\", \"hard\" or \"none\", not {pin:?}")));
        };
        options.pin = named;
        options.unpin = named == Pin::None;
    }
    Ok(options)
}

pub fn pin_name(pin: Pin) -> Option<&'static str> {
    PINS.iter().find(|&&(_, named)| named == pin && pin != Pin::None).map(|&(name, _)| name)
}

/// A number of bytes, or text such as `"64MiB"`.
pub fn size(size: &Bound<'_, PyAny>) -> Result<usize> {
    Ok(match size.cast::<PyString>() {
        Ok(text) => polyrail::parse_size(text.to_str()?)?,
        Err(_) => integer(size)?,
    } as usize)
}
