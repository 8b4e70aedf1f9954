//! A value that has been fetched.

use std::ffi::c_int;
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;

/// A writable buffer that takes over a get's bytes without copying them. Mooncake calls it a `BufferHandle`.
#[pyclass(frozen, module = "polyrail._native")]
pub struct Value(NonNull<[u8]>);

// SAFETY: it owns its bytes, and only Python's views of the buffer reach them.
unsafe impl Send for Value {}
// SAFETY: as above.
unsafe impl Sync for Value {}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Value {
        Value(NonNull::from(Box::leak(bytes.into_boxed_slice())))
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and every view keeps this object alive.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[pymethods]
impl Value {
    fn ptr(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let bytes = this.get().0;
        // SAFETY: Python passes a view to fill, which refers to `this`, the owner of the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), bytes.as_ptr().cast(), bytes.len() as _, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
