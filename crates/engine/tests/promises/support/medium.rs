//! Running a test with files or GPU memory in place of the caller's memory.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::os::fd::FromRawFd;
use std::sync::LazyLock;
use std::sync::atomic::AtomicI64;

const VARIABLE: &str = "TEST_MEDIUM";

/// What `Memory::Caller` stands for in this process and its nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    Host,
    File,
    Gpu,
    /// Under a driver from before batched copies.
    OldGpu,
}

impl Medium {
    pub fn current() -> Medium {
        let name = std::env::var(VARIABLE).unwrap_or_default();
        [Medium::File, Medium::Gpu].into_iter().find(|it| format!("{it:?}") == name).unwrap_or(Medium::Host)
    }

    /// Applies to the processes started from now on. It is for a process with one thread.
    pub fn choose(self) {
        let (on_gpu, old) = (matches!(self, Medium::Gpu | Medium::OldGpu), self == Medium::OldGpu);
        // SAFETY: no other thread reads the environment.
        unsafe {
            std::env::set_var(VARIABLE, format!("{:?}", if on_gpu { Medium::Gpu } else { self }));
            if on_gpu && !has_real_gpu() {
                std::env::set_var("LD_LIBRARY_PATH", polyrail_lab::cuda_stand_in(old));
            }
        }
    }
}

/// Set by `scripts/test-gpu`.
pub fn has_real_gpu() -> bool {
    std::env::var_os("TEST_REAL_GPU").is_some()
}

/// A file with no name.
pub fn new_file(len: usize) -> File {
    // SAFETY: the name is terminated, and the new descriptor has no other owner.
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"file".as_ptr(), libc::MFD_CLOEXEC)) };
    file.set_len(len as u64).unwrap();
    file
}

/// The tests' own way to the driver, which shares nothing with the engine's.
pub mod cuda {
    use super::*;

    fn symbol(name: &CStr) -> *mut c_void {
        // SAFETY: the name is terminated, and the library is a CUDA driver.
        static LIBRARY: LazyLock<usize> = LazyLock::new(|| unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), 1) } as _);
        assert_ne!(*LIBRARY, 0, "there is no CUDA driver");
        // SAFETY: the library is open.
        let symbol = unsafe { libc::dlsym(*LIBRARY as _, name.as_ptr()) };
        assert!(!symbol.is_null(), "the driver has no {name:?}");
        symbol
    }

    /// # Safety
    /// The function must take up to three integers or pointers, which these must suit.
    pub unsafe fn call(name: &CStr, [a, b, c]: [usize; 3]) {
        // SAFETY: surplus arguments in registers are ignored, and the caller vouches for the rest.
        let result =
            unsafe { std::mem::transmute::<*mut c_void, extern "C" fn(_, _, _) -> i32>(symbol(name))(a, b, c) };
        assert_eq!(result, 0, "{name:?} failed");
    }

    /// Runs `work` in the first GPU's context.
    pub fn in_context(work: impl FnOnce()) {
        let mut context = 0usize;
        // SAFETY: each call gets the arguments that CUDA documents.
        unsafe {
            call(c"cuInit", [0; 3]);
            call(c"cuDevicePrimaryCtxRetain", [&raw mut context as _, 0, 0]);
            call(c"cuCtxPushCurrent_v2", [context, 0, 0]);
            work();
            call(c"cuCtxPopCurrent_v2", [&raw mut context as _, 0, 0]);
        }
    }

    pub fn allocate(len: usize) -> usize {
        let mut address = 0usize;
        // SAFETY: it writes one local variable.
        in_context(|| unsafe { call(c"cuMemAlloc_v2", [&raw mut address as _, len, 0]) });
        address
    }

    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn copy(to: usize, from: usize, len: usize) {
        // SAFETY: the caller vouches for the ranges. A copy from pageable memory may return before it is done.
        in_context(|| unsafe {
            call(c"cuMemcpy", [to, from, len]);
            call(c"cuCtxSynchronize", [0; 3]);
        });
    }

    /// One of the stand-in's counters or switches.
    pub fn stand_in(name: &CStr) -> &'static AtomicI64 {
        // SAFETY: each of these is an atomic long, and the library stays loaded.
        unsafe { AtomicI64::from_ptr(symbol(name).cast()) }
    }
}
