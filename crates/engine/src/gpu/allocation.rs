//! GPU memory: ours, and finding out about the application's.

use std::ffi::c_void;
use std::io;

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute as Attribute};

use super::{Driver, Gpu, check};

/// Zeroed memory that we allocated.
pub(crate) struct Allocation {
    gpu: &'static Gpu,
    pub base: usize,
}

impl Allocation {
    pub fn new(gpu: &'static Gpu, len: usize) -> io::Result<Self> {
        let (_current, len, mut base) = (gpu.enter()?, len.max(1), 0);
        // SAFETY: it writes one local variable.
        check("cuMemAlloc", unsafe { sys::cuMemAlloc_v2(&mut base, len) })?;
        let allocation = Self { gpu, base: base as usize };
        // SAFETY: the range has just been allocated.
        gpu.run(|stream| check("cuMemsetD8Async", unsafe { sys::cuMemsetD8Async(base, 0, len, stream) }))?;
        Ok(allocation)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: it is ours, and its region has been revoked.
            _ = unsafe { sys::cuMemFree_v2(self.base as _) };
        }
    }
}

/// The allocation that holds an address.
pub(super) struct Extent {
    pub gpu: u32,
    pub base: usize,
    pub end: usize,
}

impl Extent {
    /// `None` for an address that is not mapped GPU memory. The driver must be initialised.
    pub fn around(address: usize) -> Option<Self> {
        let mut asked = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let (mut kind, mut gpu, mut base, mut len) = (0u32, 0u32, 0usize, 0usize);
        let mut answers: [*mut c_void; 4] =
            [(&raw mut kind).cast(), (&raw mut gpu).cast(), (&raw mut base).cast(), (&raw mut len).cast()];
        // SAFETY: each answer has the size of its attribute. Any address may be asked about.
        let result = unsafe { sys::cuPointerGetAttributes(4, asked.as_mut_ptr(), answers.as_mut_ptr(), address as _) };
        let on_gpu = result == sys::CUresult::CUDA_SUCCESS && kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
        (on_gpu && address.wrapping_sub(base) < len).then(|| Self { gpu, base, end: base + len })
    }
}

/// The GPU that holds an address, if the application has loaded CUDA and there is one.
pub(crate) fn find(address: usize) -> Option<u32> {
    (Driver::is_loaded() && Driver::get().is_ok()).then(|| Extent::around(address)).flatten().map(|extent| extent.gpu)
}

impl Gpu {
    /// Checks that a range is this GPU's. A copy that strayed would end every use of CUDA in the process.
    pub fn check_holds(&self, base: usize, len: usize) -> io::Result<()> {
        let _current = self.enter()?;
        let end = base.checked_add(len).ok_or_else(|| io::Error::other("the range overflows"))?;
        let ours = |address: usize| match Extent::around(address) {
            Some(extent) if extent.gpu == self.index => Ok(extent.end),
            Some(extent) => Err(io::Error::other(format!("{address:#x} is on GPU {}", extent.gpu))),
            None => Err(io::Error::other(format!("{address:#x} is not GPU memory"))),
        };
        let mut checked = base;
        while checked < end {
            checked = ours(checked)?;
        }
        // A reserved range that is mapped piece by piece counts as one allocation, however much of it is mapped.
        if len > 0 { ours(end - 1).map(drop) } else { Ok(()) }
    }
}
