//! Teams. One takes no symmetric memory, so there is no limit on their number.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::collective::{Group, tag_of};
use crate::job::Job;
use crate::lock;

/// `shmem_team_t`: one of the constants, or the address of a [`Team`] that the job holds.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

pub const INVALID: Handle = Handle(0);
pub const WORLD: Handle = Handle(1);
pub const SHARED: Handle = Handle(2);

pub struct Team {
    pub group: Group,
    /// Only reported back, since contexts need nothing set aside.
    pub contexts: c_int,
    children: AtomicU64,
}

impl Team {
    pub fn predefined(handle: Handle, me: usize, hosts: &[u32], members: Arc<[u32]>) -> Self {
        let group = Group::on_hosts(me, hosts, tag_of(&[handle.0 as u64]), members);
        Self { group, contexts: 0, children: AtomicU64::new(0) }
    }

    /// Makes the next child, of the PEs with these ranks here. Every PE of this team must call it, member or not.
    pub fn split(&self, job: &Job, ranks: impl Iterator<Item = usize>, contexts: c_int) -> Handle {
        let tag = tag_of(&[self.group.tag, self.children.fetch_add(1, Relaxed)]);
        let members: Arc<[u32]> = ranks.map(|rank| self.group.members[rank]).collect();
        if !members.contains(&(job.me as u32)) {
            return INVALID;
        }
        let team = Arc::new(Self { group: Group::new(job, tag, members), contexts, children: AtomicU64::new(0) });
        let address = Arc::as_ptr(&team).expose_provenance();
        lock(&job.teams).insert(address, team);
        Handle(address)
    }
}

impl Handle {
    #[inline]
    pub fn team(self, job: &Job) -> Option<&Team> {
        match self {
            INVALID => None,
            WORLD => Some(&job.world),
            SHARED => Some(&job.shared),
            // SAFETY: the program may pass only a handle that it has been given and has not destroyed.
            Self(address) => Some(unsafe { &*std::ptr::with_exposed_provenance(address) }),
        }
    }

    /// Returns whether it was a team that the program made.
    pub fn destroy(self, job: &Job) -> bool {
        lock(&job.teams).remove(&self.0).is_some()
    }
}
