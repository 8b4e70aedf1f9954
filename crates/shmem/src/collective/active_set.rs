//! Active sets, by which the deprecated collectives name their PEs in each call.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use polyrail::internal::lock;

use super::group::{Group, tag_of};
use crate::call::CallSite;
use crate::memory::Address;
use crate::transport::LocalPe;

const MOST_CACHED: usize = 256;

/// The groups of the active sets in recent use. It is only a cache, so it can be emptied at any time.
#[derive(Default)]
pub struct ActiveSets {
    /// By first PE, last PE, stride and `pSync`.
    groups: Mutex<HashMap<[u64; 4], Arc<Group>>>,
}

impl ActiveSets {
    /// Checks the program's `PE_start`, `logPE_stride`, `PE_size` and `pSync`, and returns the group that they name.
    pub fn group(
        &self,
        local: &LocalPe,
        call: CallSite,
        start: c_int,
        log_stride: c_int,
        size: c_int,
        sync: Address,
    ) -> Arc<Group> {
        let first = start as usize;
        let stride = 1usize << log_stride.clamp(0, 31);
        let last = first.saturating_add(stride.saturating_mul((size as usize).wrapping_sub(1)));
        let set = format_args!("the active set of {size} PEs from {start} with a stride of 2^{log_stride}");
        if log_stride < 0 || last >= local.pes {
            call.fail(format_args!("{set} is out of range: the PEs are 0 to {}", local.pes - 1));
        }
        if !(first..=last).contains(&local.me) || (local.me - first) & (stride - 1) != 0 {
            call.fail(format_args!("this PE is not in {set}"));
        }
        // Threads may use one set at once, each with its own pSync.
        let sync = local.space.locate(call, sync, 1, true);
        let key = [first, last, stride, sync.offset << 8 | sync.segment].map(|word| word as u64);

        let mut groups = lock(&self.groups);
        if groups.len() == MOST_CACHED {
            groups.clear();
        }
        let group = groups.entry(key).or_insert_with(|| {
            let members = (first..=last).step_by(stride).map(|pe| pe as u32).collect();
            Arc::new(Group::new(local, tag_of(&key), members))
        });
        Arc::clone(group)
    }
}
