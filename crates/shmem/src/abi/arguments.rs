//! The arguments that many operations share: a context, a PE and a local buffer.

use std::ffi::c_int;

use crate::call::CallSite;
use crate::job::Job;
use crate::memory::{Address, Span};
use crate::rma::Context;
use crate::transport::LocalPe;

/// `shmem_ctx_t`: one of the constants, or the address of a [`Context`] that the job holds.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(usize);

impl ContextHandle {
    pub const INVALID: Self = Self(0);
    const DEFAULT: Self = Self(1);

    /// # Safety
    /// The handle must not be resolved once the context has been freed.
    pub unsafe fn of(context: *const Context) -> Self {
        Self(context.expose_provenance())
    }

    /// Whether it names this context that the program created. It does not follow the handle, which may be stale.
    pub fn names(self, context: &Context) -> bool {
        self.0 == std::ptr::from_ref(context).addr()
    }

    #[inline(always)]
    pub fn context(self, job: &Job) -> Option<&Context> {
        match self {
            Self::DEFAULT => Some(&job.contexts.default),
            // SAFETY: the program may pass only a handle that it has been given and has not destroyed.
            Self(address) => unsafe { std::ptr::with_exposed_provenance::<Context>(address).as_ref() },
        }
    }

    /// Checks what every operation on a PE needs, and gives that PE's number in the world.
    #[inline(always)]
    pub fn resolve(self, call: CallSite, pe: c_int) -> (&'static LocalPe, &'static Context, usize) {
        let job = Job::of(call);
        let context = self.context(job).unwrap_or_else(|| refuse_invalid(call));
        (&job.local, context, context.world_pe(&job.local, call, pe))
    }

    /// For the fast paths: this PE, if the context numbers PEs as the world does. It never fails, so it makes no call.
    #[inline(always)]
    pub fn local_if_world(self) -> Option<&'static LocalPe> {
        let job = Job::current()?;
        if self.context(job)?.team.is_none() { Some(&job.local) } else { None }
    }
}

#[cold]
fn refuse_invalid(call: CallSite) -> ! {
    call.fail(format_args!("the context is SHMEM_CTX_INVALID"))
}

/// The fastest path: a near PE's copy of one word of eight bytes in the heap, on the default context.
#[inline(always)]
pub fn near_long(call: CallSite, ctx: ContextHandle, word: Address, count: usize, pe: c_int) -> Option<Span> {
    if ctx != ContextHandle::DEFAULT || count != 1 || call.size != 8 {
        return None;
    }
    Job::current()?.local.space.near_word::<8>(word, pe as usize)
}

/// The program's own buffer.
///
/// # Safety
/// Unless it is null, the program must have passed `address` as a buffer of `len` bytes.
pub unsafe fn buffer(call: CallSite, address: Address, len: usize) -> Span {
    if address == Address::NULL {
        call.fail(format_args!("the local buffer is a null pointer"));
    }
    // SAFETY: the program keeps its buffer until the operation is complete.
    unsafe { address.span(len) }
}
