//! The memory behind a DLPack object, such as a torch tensor.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};

use crate::error::{Error, Result};
use crate::memory::{Memory, not_contiguous, permuted};

/// `kDLCPU`, `kDLCUDAHost` and `kDLROCMHost`.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
/// `kDLCUDA` and `kDLCUDAManaged`.
const CUDA_DEVICES: [i32; 2] = [2, 13];
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The capsule is kept unconsumed as the owner, so its own destructor lets the tensor go.
pub fn memory(object: &Bound<'_, PyAny>) -> Result<Memory> {
    let capsule = export(object)?;
    let (tensor, flags) = if let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor_versioned")) {
        let pointer = pointer.cast::<Versioned>();
        // SAFETY: every version of this structure starts with its major version.
        let major = unsafe { pointer.cast::<u32>().read() };
        if major != 1 {
            return Err(Error::invalid(format!("DLPack version {major} is not supported")));
        }
        // SAFETY: the name and the version say what it points to, and the capsule keeps that alive.
        let versioned = unsafe { pointer.as_ref() };
        (&versioned.tensor, versioned.flags)
    } else {
        // SAFETY: a capsule of this name points to a structure that starts with a tensor, and keeps it alive.
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0)
    };
    let gpu = match tensor.device_type {
        device if HOST_DEVICES.contains(&device) => None,
        device if CUDA_DEVICES.contains(&device) => Some(tensor.device_id as u32),
        device => return Err(Error::invalid(format!("DLPack device type {device} is neither host nor CUDA memory"))),
    };
    if flags & COPIED != 0 {
        return Err(Error::invalid("the object exported a copy of its memory, which peers would change in vain"));
    }
    Ok(Memory {
        address: tensor.data as usize + tensor.byte_offset as usize,
        len: contiguous_bytes(tensor)?,
        gpu,
        writable: flags & READ_ONLY == 0,
        owner: Box::new(capsule.unbind()),
    })
}

fn export<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    let is_set = |flag| object.getattr_opt(flag)?.map_or(Ok(false), |flag| flag.is_truthy());
    // torch exports no tensor that tracks gradients; a detached one shares its memory.
    let object = if is_set("requires_grad")? { object.call_method0("detach")? } else { object.clone() };
    if is_set("is_cuda")? {
        return Ok(py.import("polyrail._tensors")?.call_method1("export_from_gpu", (object,))?.cast_into()?);
    }
    let capsule = match object.call_method("__dlpack__", (), Some(&[("max_version", (1, 0))].into_py_dict(py)?)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0("__dlpack__"),
        capsule => capsule,
    };
    Ok(capsule?.cast_into()?)
}

/// The tensor's size, if its items lie in row-major order without gap or overlap.
fn contiguous_bytes(tensor: &Tensor) -> Result<usize> {
    let column = |start: *const i64| match usize::try_from(tensor.dimensions) {
        // SAFETY: a shape or stride pointer that is not null has one entry for each dimension.
        Ok(dimensions) if !start.is_null() => unsafe { std::slice::from_raw_parts(start, dimensions) },
        _ => &[],
    };
    let (shape, strides) = (column(tensor.shape), column(tensor.strides));
    let impossible = || Error::invalid("the tensor's shape has no size");
    let items = shape.iter().try_fold(1usize, |items, &extent| items.checked_mul(extent.try_into().ok()?));
    let items = items.ok_or_else(impossible)?;
    // The last axis first. The stride of an axis of one item means nothing.
    let mut axes: Vec<_> = strides.iter().copied().zip(shape.iter().copied()).rev().collect();
    axes.retain(|&(_, extent)| extent > 1);
    if items > 0 && !is_dense(&axes) {
        axes.sort_unstable();
        return Err(if is_dense(&axes) { permuted() } else { not_contiguous() });
    }
    let bits = items.checked_mul(usize::from(tensor.bits) * usize::from(tensor.lanes)).ok_or_else(impossible)?;
    Ok(bits.div_ceil(8))
}

/// Whether each (stride, extent) steps over exactly the axes before it.
fn is_dense(axes: &[(i64, i64)]) -> bool {
    let mut covered = 1;
    for &(stride, extent) in axes {
        if stride != covered {
            return false;
        }
        covered = covered.saturating_mul(extent);
    }
    true
}
