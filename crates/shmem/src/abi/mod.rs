//! The untyped operations that `api/core.h` declares. They check what the program passes, and hold little else.

mod atomics;
mod collectives;
mod contexts;
mod locks;
mod memory;
mod rma;
mod teams;
mod waits;

use std::ffi::c_int;

use crate::call::Site;
use crate::job::Job;
use crate::life;

#[unsafe(no_mangle)]
extern "C" fn polyrail_init(call: Site) {
    life::init(call);
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_finalize(call: Site) {
    life::finalize(call);
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_global_exit(status: c_int) -> ! {
    life::global_exit(status)
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_is_initialized() -> bool {
    Job::current().is_some()
}

/// Element `index` of an array that the program has passed.
fn element<T>(array: *const T, index: usize) -> T {
    // SAFETY: the program vouches for its array, and we stay within the length that it gave.
    unsafe { array.add(index).read() }
}
