//! Mapping another process's GPU memory.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::{self, CUipcMemHandle};

use super::Gpu;
use super::allocation::extent_around;
use super::driver::check;
use crate::base::logging::log_once;
use crate::base::sync::lock;

const HANDLE: usize = size_of::<CUipcMemHandle>();

/// What another process on this host can map a region by: its allocation's handle, then its offset in that.
#[derive(Clone, Debug)]
pub(crate) struct IpcHandle(pub [u8; IpcHandle::SIZE]);

impl IpcHandle {
    pub const SIZE: usize = HANDLE + 8;

    /// `None` unless the range lies in one allocation of `cuMemAlloc`'s.
    pub fn new(gpu: &Gpu, base: usize, len: usize) -> Option<Self> {
        let _current = gpu.enter().ok()?;
        let extent = extent_around(base).filter(|extent| len <= extent.end - base)?;
        let mut handle = CUipcMemHandle { reserved: [0; HANDLE] };
        // SAFETY: it writes one local variable.
        check("cuIpcGetMemHandle", unsafe { sys::cuIpcGetMemHandle(&mut handle, extent.start as _) })
            .inspect_err(|error| log_once!(info, "some GPU memory will be staged even within this host: {error}"))
            .ok()?;
        let mut bytes = [0; Self::SIZE];
        bytes[..HANDLE].copy_from_slice(&handle.reserved.map(|byte| byte.to_ne_bytes()[0]));
        bytes[HANDLE..].copy_from_slice(&(base - extent.start).to_ne_bytes());
        Some(Self(bytes))
    }
}

/// A neighbour's GPU region, which each of our GPUs maps when it first copies from it.
pub(crate) struct PeerRegion {
    handle: IpcHandle,
    /// `None` for a GPU that could not map it.
    imports: Mutex<BTreeMap<u32, Option<Import>>>,
    /// A copy from it has failed. This is apart from the lock, which is held while the driver blocks.
    unusable: AtomicBool,
}

impl PeerRegion {
    pub fn new(handle: IpcHandle) -> Self {
        Self { handle, imports: Mutex::default(), unusable: AtomicBool::new(false) }
    }

    /// Whether copying from it is worth trying. It never blocks.
    pub fn is_usable(&self) -> bool {
        !self.unusable.load(Relaxed)
    }

    /// Where `gpu` can copy a range from, for as long as this lives. It may block.
    pub fn locate(&self, gpu: &'static Gpu, offset: usize, len: usize) -> Option<usize> {
        let mut imports = lock(&self.imports);
        let import = imports.entry(gpu.index).or_insert_with(|| {
            let warn = |error: &_| log_once!(warn, "a neighbour's GPU memory is staged, not copied directly: {error}");
            Import::open(gpu, &self.handle).inspect_err(warn).ok()
        });
        let address = import.as_ref().and_then(|import| import.locate(offset, len));
        if address.is_none() {
            self.unusable.store(true, Relaxed);
        }
        address
    }
}

/// A peer's allocation, mapped for one of our GPUs.
struct Import {
    gpu: &'static Gpu,
    base: usize,
    /// Of the peer's region, within the allocation.
    offset: usize,
    len: usize,
}

impl Import {
    pub fn open(gpu: &'static Gpu, ipc_handle: &IpcHandle) -> io::Result<Self> {
        let handle = CUipcMemHandle { reserved: std::array::from_fn(|at| ipc_handle.0[at] as _) };
        let offset = usize::from_ne_bytes(std::array::from_fn(|at| ipc_handle.0[HANDLE + at]));
        let (_current, mut base) = (gpu.enter()?, 0);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and writes one local variable.
        check("cuIpcOpenMemHandle", unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, handle, flags) })?;
        let base = base as usize;
        Ok(Self { gpu, base, offset, len: extent_around(base).map_or(0, |extent| extent.end - base) })
    }

    /// The address of a range of the peer's region, if it lies in what is mapped.
    pub fn locate(&self, offset: usize, len: usize) -> Option<usize> {
        let start = self.offset.checked_add(offset)?;
        (start.checked_add(len)? <= self.len).then(|| self.base + start)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: we opened it, and every copy from it has been waited for.
            _ = unsafe { sys::cuIpcCloseMemHandle(self.base as _) };
        }
    }
}
