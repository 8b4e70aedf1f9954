//! Finds the bytes behind a Python object, and keeps them in place.

use std::ffi::{CStr, c_char};

use polyrail::{Engine, Region, Rights};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::dlpack;
use crate::error::{Error, Result};

/// Memory that stays valid while `owner` lives.
pub struct Memory {
    pub address: usize,
    pub len: usize,
    /// The GPU that it is on, in which case the CPU must not touch it.
    pub gpu: Option<u32>,
    pub writable: bool,
    pub owner: Box<dyn Send + Sync>,
}

impl Memory {
    pub fn of(object: &Bound<'_, PyAny>) -> Result<Memory> {
        // SAFETY: `object` is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            match from_buffer(object) {
                // Some libraries' arrays are buffers only while they are on the host.
                Err(Error::Python(_)) if object.hasattr("__dlpack__")? => dlpack::memory(object),
                memory => memory,
            }
        } else if object.hasattr("__dlpack__")? {
            dlpack::memory(object)
        } else {
            let found = object.get_type().name()?;
            Err(PyTypeError::new_err(format!("expected an array, a tensor or a buffer, not {found}")).into())
        }
    }

    /// For memory that stays registered after the call: its object also refuses to move it while `owner` lives.
    pub fn held(object: &Bound<'_, PyAny>) -> Result<Memory> {
        let memory = Memory::of(object)?;
        let holds = object.py().import("polyrail._holds")?.call_method1("hold", (object,))?;
        Ok(Memory { owner: Box::new((memory.owner, holds.unbind())), ..memory })
    }
}

/// Registers memory on `gpu`, or without one wherever it turns out to be.
///
/// # Safety
/// As for [`Engine::register_raw`].
pub unsafe fn register(
    engine: &Engine,
    gpu: Option<u32>,
    address: usize,
    len: usize,
    rights: Rights,
) -> polyrail::Result<Region> {
    // SAFETY: the caller's promise.
    unsafe {
        match gpu {
            Some(gpu) => engine.register_gpu(gpu, address as *mut u8, len, rights, ()),
            None => engine.register_raw(address as *mut u8, len, rights, ()),
        }
    }
}

/// Lets a forked child keep the pages of allocated host memory, since arrays that view them would crash it otherwise.
pub fn keep_across_fork(region: &Region) {
    // SAFETY: the advice changes no contents, and the range is the region's own mapping.
    unsafe { libc::madvise(region.as_ptr().cast(), region.len(), libc::MADV_DOFORK) };
}

pub fn not_contiguous() -> Error {
    Error::invalid("the memory is not contiguous: pass the array that it is a view of, or a contiguous copy")
}

/// Only bytes are moved and kept, so the other end would read the items in another order.
pub fn permuted() -> Error {
    Error::invalid(
        "the array is transposed or in Fortran order, so its bytes are not in the order of its items: \
         pass the array that it is a view of, or a copy from np.ascontiguousarray or Tensor.contiguous",
    )
}

fn from_buffer(object: &Bound<'_, PyAny>) -> Result<Memory> {
    // NumPy has no format string for some types, such as bfloat16, and then exports only if none is asked for.
    let export = Export::new(object, ffi::PyBUF_RECORDS_RO).or_else(|_| Export::new(object, ffi::PyBUF_STRIDES))?;
    let view = &*export.0;
    // SAFETY: the view is filled in.
    let is_in_order = |order: u8| unsafe { ffi::PyBuffer_IsContiguous(view, order as c_char) != 0 };
    if !is_in_order(b'C') {
        return Err(if is_in_order(b'F') { permuted() } else { not_contiguous() });
    }
    // SAFETY: the format is null or a C string.
    let format = if view.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(view.format) } };
    // Field names sit between colons; `O` elsewhere is a pointer to a Python object.
    if format.to_bytes().split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O')) {
        return Err(Error::invalid("the array holds Python objects, whose bytes mean nothing to a peer"));
    }
    let (address, len, writable) = (view.buf as usize, view.len as usize, view.readonly == 0);
    Ok(Memory { address, len, gpu: None, writable, owner: Box::new(export) })
}

/// A held buffer export. Boxed, because exporters may point into the view itself.
struct Export(Box<ffi::Py_buffer>);

// SAFETY: after it is made, the view is used only to release it, with the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    fn new(object: &Bound<'_, PyAny>, flags: i32) -> PyResult<Export> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: `object` is alive and `view` is writable.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } {
            0 => Ok(Export(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was filled in by `PyObject_GetBuffer`, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}
