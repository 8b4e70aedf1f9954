//! The process's pool of page-locked memory, which a GPU copies to and from at the speed of its bus.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys;

use super::Gpu;
use super::driver::check;
use crate::base::logging::log_once;
use crate::base::sync::lock;

const UNIT: usize = 256 << 10;
const UNITS: usize = 512;

static BASE: OnceLock<usize> = OnceLock::new();
static TAKEN: Mutex<[bool; UNITS]> = Mutex::new([false; UNITS]);

/// Allocates the pool if there is none yet. That may wait for running kernels, so it is never done for a transfer.
pub(super) fn prepare(gpu: &Gpu) {
    if BASE.get().is_some() {
        return;
    }
    let mut base = std::ptr::null_mut();
    let allocated = gpu.enter().and_then(|_current| {
        // SAFETY: it writes one local variable.
        check("cuMemHostAlloc", unsafe { sys::cuMemHostAlloc(&mut base, UNITS * UNIT, sys::CU_MEMHOSTALLOC_PORTABLE) })
    });
    match allocated {
        Ok(()) => _ = BASE.set(base.expose_provenance()),
        Err(error) => log_once!(warn, "GPU memory will be staged through slower, pageable buffers, since {error}"),
    }
}

/// A part of the pool.
pub(crate) struct Pinned {
    pub base: usize,
    units: Range<usize>,
}

impl Pinned {
    /// `None` if there is no room. Nobody waits for some, since a stopped peer's lane may hold its part for long.
    pub fn take(len: usize) -> Option<Self> {
        let (pool, count, mut taken) = (*BASE.get()?, len.div_ceil(UNIT).max(1), lock(&TAKEN));
        let Some(first) = taken.windows(count).position(|units| !units.contains(&true)) else {
            log_once!(warn, "slices are staged through slower, pageable buffers whenever all pinned memory is in use");
            return None;
        };
        taken[first..first + count].fill(true);
        Some(Self { base: pool + first * UNIT, units: first..first + count })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&TAKEN)[self.units.clone()].fill(false);
    }
}
