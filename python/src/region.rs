//! `polyrail.Region` and `polyrail.RemoteRegion`.

use std::ffi::c_int;
use std::sync::Arc;

use polyrail::{ErrorKind, Rights};
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::{Error, Result};
use crate::lifetime::Core;

const RIGHTS: [(&str, Rights); 4] =
    [("none", Rights::None), ("r", Rights::Read), ("w", Rights::Write), ("rw", Rights::ReadWrite)];

pub fn parse_rights(text: &str) -> Result<Rights> {
    let found = RIGHTS.iter().find(|(name, _)| *name == text).map(|&(_, rights)| rights);
    found.ok_or_else(|| Error::invalid(format!("rights are \"r\", \"w\", \"rw\" or \"none\", not {text:?}")))
}

fn rights_name(rights: Rights) -> &'static str {
    RIGHTS.iter().find(|&&(_, named)| named == rights).map_or("none", |&(name, _)| name)
}

/// Whose memory a region is.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Allocated,
    AllocatedOnGpu,
    Writable,
    ReadOnly,
}

/// Registered memory or a file, of this engine. Allocated host memory is also a buffer.
#[pyclass(frozen, weakref, module = "polyrail")]
pub struct Region {
    core: Arc<Core>,
    region: Arc<polyrail::Region>,
    origin: Origin,
}

impl Region {
    pub fn new(core: &Arc<Core>, region: Arc<polyrail::Region>, origin: Origin) -> Region {
        Region { core: core.clone(), region, origin }
    }

    /// The region as a source, or else as a destination. The engine cannot tell that `bytes` is read-only.
    pub fn local_end(&self, is_source: bool) -> Result<&polyrail::Region> {
        if !is_source && self.origin == Origin::ReadOnly {
            return Err(Error::refused(ErrorKind::Denied, "the destination is read-only memory"));
        }
        Ok(&self.region)
    }
}

#[pymethods]
impl Region {
    /// What a peer needs in order to reach this region.
    #[getter]
    fn descriptor(&self) -> RemoteRegion {
        RemoteRegion(self.region.descriptor())
    }

    #[getter]
    fn rights(&self) -> &'static str {
        rights_name(self.region.rights())
    }

    /// The GPU that it is on, by CUDA's number.
    #[getter]
    fn gpu(&self) -> Option<u32> {
        self.region.gpu()
    }

    /// How torch and CuPy view allocated GPU memory. They keep this object, whose memory stays even once revoked.
    #[getter(__cuda_array_interface__)]
    fn cuda_array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.origin != Origin::AllocatedOnGpu {
            return Err(PyAttributeError::new_err("only a region allocated on a GPU has __cuda_array_interface__"));
        }
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (self.region.len(),))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (if self.region.is_empty() { 0 } else { self.region.as_ptr().addr() }, false))?;
        Ok(interface)
    }

    /// Deregisters: once it returns, no peer can change the memory.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.core.deregister(py, &self.region)
    }

    fn __len__(&self) -> usize {
        self.region.len()
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(_exception.py())
    }

    fn __repr__(&self) -> String {
        describe("Region", &self.region.descriptor())
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Region { region, origin, .. } = this.get();
        if *origin == Origin::AllocatedOnGpu {
            return Err(PyBufferError::new_err("GPU memory is not a buffer: view it with torch.as_tensor"));
        } else if *origin != Origin::Allocated {
            return Err(PyBufferError::new_err("only an allocated region is a buffer: use the object you registered"));
        }
        let (base, len) = (region.as_ptr().cast(), region.len() as isize);
        // SAFETY: Python passes a view to fill. It refers to `this`, whose memory stays mapped even once revoked.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), base, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Names a region of a peer. Plain data: it keeps nothing alive.
#[pyclass(frozen, module = "polyrail")]
pub struct RemoteRegion(pub polyrail::RemoteRegion);

#[pymethods]
impl RemoteRegion {
    #[new]
    fn new(serialized: &[u8]) -> Result<RemoteRegion> {
        Ok(RemoteRegion(polyrail::RemoteRegion::from_bytes(serialized)?))
    }

    #[getter]
    fn label(&self) -> &str {
        self.0.label()
    }

    #[getter]
    fn rights(&self) -> &'static str {
        rights_name(self.0.rights())
    }

    fn __len__(&self) -> usize {
        self.0.len() as usize
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn __getnewargs__(&self) -> (Vec<u8>,) {
        (self.0.to_bytes(),)
    }

    fn __repr__(&self) -> String {
        describe("RemoteRegion", &self.0)
    }
}

fn describe(class: &str, region: &polyrail::RemoteRegion) -> String {
    format!("<polyrail.{class} {:?}, {} bytes, {}>", region.label(), region.len(), rights_name(region.rights()))
}
