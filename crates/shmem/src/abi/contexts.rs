//! Contexts, sessions and ordering.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::element;
use crate::call::Site;
use crate::context::Context;
use crate::job::Job;
use crate::{lock, team};

/// `shmem_ctx_t`: one of the constants, or the address of a [`Context`] that the job holds.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Ctx(usize);

const INVALID: Ctx = Ctx(0);
pub const DEFAULT: Ctx = Ctx(1);

impl Ctx {
    #[inline(always)]
    fn context(self, job: &Job) -> Option<&Context> {
        match self {
            DEFAULT => Some(&job.default),
            // SAFETY: the program may pass only a handle that it has been given and has not destroyed.
            Self(address) => unsafe { std::ptr::with_exposed_provenance::<Context>(address).as_ref() },
        }
    }

    /// Checks what every operation on a PE needs, and gives that PE's number in the world.
    #[inline(always)]
    pub fn aim(self, call: Site, pe: c_int) -> (&'static Job, &'static Context, usize) {
        let job = Job::of(call);
        let context = self.context(job).unwrap_or_else(|| refuse_invalid(call));
        (job, context, context.world_pe(job, call, pe))
    }

    /// The same for the usual case alone, with no way to fail and so no call to set up for.
    #[inline(always)]
    pub fn aim_quickly(self, pe: c_int) -> Option<(&'static Job, usize)> {
        let job = Job::current()?;
        ((pe as usize) < job.pes && self.context(job)?.team == team::WORLD).then_some((job, pe as usize))
    }
}

#[cold]
fn refuse_invalid(call: Site) -> ! {
    call.fail(format_args!("the context is SHMEM_CTX_INVALID"))
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_ctx_create(call: Site, team: team::Handle, made: &mut Ctx) -> c_int {
    let job = Job::of(call);
    *made = team.team(job).map_or(INVALID, |found| {
        let context = Arc::new(Context::new(team, (team != team::WORLD).then(|| found.group.members.clone())));
        let handle = Ctx(Arc::as_ptr(&context).expose_provenance());
        lock(&job.contexts).push(context);
        handle
    });
    c_int::from(*made == INVALID)
}

/// Completes and frees the contexts that are `doomed`, and returns how many there were.
pub fn destroy(job: &Job, doomed: impl Fn(&Arc<Context>) -> bool) -> usize {
    let doomed: Vec<_> = lock(&job.contexts).extract_if(.., |context| doomed(context)).collect();
    doomed.iter().for_each(|context| context.quiet(job));
    doomed.len()
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_ctx_destroy(call: Site, ctx: Ctx) {
    let job = Job::of(call);
    if ctx != INVALID && destroy(job, |context| Arc::as_ptr(context).addr() == ctx.0) == 0 {
        call.fail(format_args!("the context is the default one, or has been destroyed"));
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_ctx_get_team(call: Site, ctx: Ctx, team: &mut team::Handle) -> c_int {
    *team = ctx.context(Job::of(call)).map_or(team::INVALID, |context| context.team);
    c_int::from(ctx == INVALID)
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_ctx_set_batching(call: Site, ctx: Ctx, batching: bool) {
    let job = Job::of(call);
    if let Some(context) = ctx.context(job)
        && context.is_batching.swap(batching, Relaxed)
        && !batching
    {
        context.try_send(job);
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_fence(call: Site, ctx: Ctx) {
    ctx.context(Job::of(call)).inspect(|context| context.fence());
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_quiet(call: Site, ctx: Ctx) {
    let job = Job::of(call);
    ctx.context(job).inspect(|context| context.quiet(job));
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_pe_quiet(call: Site, ctx: Ctx, pes: *const c_int, count: usize) {
    let job = Job::of(call);
    let Some(context) = ctx.context(job) else { return };
    let named = (0..count).map(|index| context.world_pe(job, call, element(pes, index)));
    let mut far: Vec<_> = named.filter(|pe| !job.is_near(*pe)).collect();
    if !far.is_empty() {
        far.sort_unstable();
        context.complete(job, |pe| far.binary_search(&pe).is_ok());
    }
    std::sync::atomic::fence(SeqCst);
}
