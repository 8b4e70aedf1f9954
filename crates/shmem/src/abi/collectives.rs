//! Collectives. A destination must be symmetric. A source need not be, though only a symmetric one is read in place.

use std::ffi::c_int;
use std::sync::Arc;

use super::rma::Blocks;
use crate::call::{Call, Site};
use crate::collective::{Group, tag_of};
use crate::job::Job;
use crate::lock;
use crate::memory::{Address, Span};
use crate::team::Handle;

/// Active sets are only cached, so the cache can be emptied at any time.
const MOST_ACTIVE_SETS: usize = 256;

/// `party_t` in `api/core.h`: a team, or an active set.
#[repr(C)]
struct Party {
    team: Handle,
    sync: Address,
    start: c_int,
    log_stride: c_int,
    size: c_int,
    is_active_set: bool,
}

impl Party {
    /// Runs a collective, and returns its status.
    #[inline]
    fn run(&self, call: Site, collective: impl FnOnce(&'static Job, &Group)) -> c_int {
        let job = Job::of(call);
        let set = self.is_active_set.then(|| self.active_set(job, call));
        let group = set.as_deref().or_else(|| Some(&self.team.team(job)?.group));
        group.map(|group| collective(job, group)).is_none().into()
    }

    fn active_set(&self, job: &Job, call: Site) -> Arc<Group> {
        let Self { start, log_stride, size, .. } = *self;
        let (first, stride) = (start as usize, 1usize << log_stride.clamp(0, 31));
        let last = first.saturating_add(stride.saturating_mul((size as usize).wrapping_sub(1)));
        let set = format_args!("the active set of {size} PEs from {start} with a stride of 2^{log_stride}");
        if log_stride < 0 || last >= job.pes {
            call.fail(format_args!("{set} is out of range: the PEs are 0 to {}", job.pes - 1));
        } else if !(first..=last).contains(&job.me) || (job.me - first) & (stride - 1) != 0 {
            call.fail(format_args!("this PE is not in {set}"));
        }
        // Threads may use one set at once, each with its own pSync.
        let sync = job.space.locate(call, self.sync.span(1), true);
        let (key, mut sets) = ([first, last, stride, sync.offset << 8 | sync.segment], lock(&job.active_sets));
        if sets.len() == MOST_ACTIVE_SETS {
            sets.clear();
        }
        let members = || (first..=last).step_by(stride).map(|pe| pe as u32).collect();
        Arc::clone(
            sets.entry(key).or_insert_with(|| Arc::new(Group::new(job, tag_of(&key.map(|it| it as u64)), members()))),
        )
    }
}

fn destination(job: &Job, call: Site, address: Address, len: usize) -> Span {
    if len == 0 {
        return Span::EMPTY;
    }
    job.space.locate(call, address.span(len), true);
    address.span(len)
}

fn origin(call: Site, address: Address, len: usize) -> Span {
    match (address, len) {
        (_, 0) => Span::EMPTY,
        (Address::NULL, _) => call.fail(format_args!("the source is a null pointer")),
        _ => address.span(len),
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_sync(call: Site, party: &Party, quiet: bool) -> c_int {
    party.run(call, |job, group| {
        if quiet {
            job.default.quiet(job);
        }
        group.sync(job, call);
    })
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_broadcast(
    call: Site,
    party: &Party,
    dest: Address,
    source: Address,
    count: usize,
    root: c_int,
) -> c_int {
    party.run(call, |job, group| {
        let (root, len) = (call.pe(root, group.members.len()), call.bytes(count));
        if group.rank != root {
            return group.broadcast(job, call, root, destination(job, call, dest, len));
        }
        group.broadcast(job, call, root, origin(call, source, len));
        if !party.is_active_set && dest != source {
            destination(job, call, dest, len).copy_from(origin(call, source, len));
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_collect(
    call: Site,
    party: &Party,
    dest: Address,
    source: Address,
    count: usize,
    fixed: bool,
) -> c_int {
    party.run(call, |job, group| {
        let len = call.bytes(count);
        let bounds = (!fixed).then(|| group.share_lengths(job, call, len));
        let bound = |rank: usize| bounds.as_ref().map_or(rank.saturating_mul(len), |bounds| bounds[rank]);
        let all = destination(job, call, dest, bound(group.members.len()));
        all.part(bound(group.rank), len).copy_from(origin(call, source, len));
        group.gather(job, call, all, bound);
    })
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_alltoall(
    call: Site,
    party: &Party,
    dest: Address,
    source: Address,
    dest_stride: isize,
    source_stride: isize,
    count: usize,
) -> c_int {
    static SHARE: Call = Call::named(c"shmem_alltoall").non_blocking();
    party.run(call, |job, group| {
        if count == 0 {
            return;
        }
        // How many elements are in a block, and how many blocks in each member's share.
        let (block, each) = if (dest_stride, source_stride) == (1, 1) { (count, 1) } else { (1, count) };
        let blocks = |first, stride: isize| {
            let total = each.saturating_mul(group.members.len());
            Blocks::new(call, first, stride.saturating_mul(block.min(isize::MAX as usize) as isize), block, total)
        };
        let (dest, source) = (blocks(dest, dest_stride), blocks(source, source_stride));
        let extent = job.space.locate(call, dest.extent, true);
        group.all_to_all(job, call, |context, rank, pe| {
            for index in 0..each {
                context.put(
                    job,
                    &SHARE,
                    pe,
                    dest.place(extent, group.rank * each + index),
                    source.block(rank * each + index),
                );
            }
        });
    })
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_reduce(call: Site, party: &Party, dest: Address, source: Address, count: usize) -> c_int {
    party.run(call, |job, group| {
        let len = call.bytes(count);
        group.reduce(job, call, destination(job, call, dest, len), origin(call, source, len));
    })
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_scan(
    call: Site,
    party: &Party,
    dest: Address,
    source: Address,
    count: usize,
    inclusive: bool,
) -> c_int {
    party.run(call, |job, group| {
        let len = call.bytes(count);
        group.scan(job, call, destination(job, call, dest, len), origin(call, source, len), inclusive);
    })
}
