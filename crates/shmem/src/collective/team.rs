//! Teams. One takes no symmetric memory, so there is no limit on their number.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use polyrail::internal::lock;

use super::group::{Group, tag_of};
use crate::transport::LocalPe;

/// `shmem_team_t`: one of the constants, or the address of a [`Team`] that [`Teams`] holds.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct TeamHandle(usize);

impl TeamHandle {
    pub const INVALID: Self = Self(0);
    pub const WORLD: Self = Self(1);
    const SHARED: Self = Self(2);

    /// The value that the program sees.
    pub fn raw(self) -> usize {
        self.0
    }
}

pub struct Team {
    pub group: Group,
    /// How many contexts the program asked for. It is only reported back, since contexts need nothing set aside.
    pub contexts: c_int,
    /// How many teams have been split from it, which makes each one's tag differ.
    splits: AtomicU64,
}

impl Team {
    fn new(local: &LocalPe, tag: u64, members: Arc<[u32]>, contexts: c_int) -> Self {
        Self { group: Group::new(local, tag, members), contexts, splits: AtomicU64::new(0) }
    }
}

/// The teams that this PE belongs to.
pub struct Teams {
    pub world: Team,
    /// This PE and the near ones.
    pub shared: Team,
    /// Those that the program has created, by address.
    created: Mutex<HashMap<usize, Arc<Team>>>,
}

impl Teams {
    pub fn new(local: &LocalPe) -> Self {
        let predefined = |handle: TeamHandle, members| Team::new(local, tag_of(&[handle.0 as u64]), members, 0);
        let all = 0..local.pes as u32;
        Self {
            world: predefined(TeamHandle::WORLD, all.clone().collect()),
            shared: predefined(TeamHandle::SHARED, all.filter(|pe| local.is_near(*pe as usize)).collect()),
            created: Mutex::default(),
        }
    }

    #[inline]
    pub fn get(&self, handle: TeamHandle) -> Option<&Team> {
        match handle {
            TeamHandle::INVALID => None,
            TeamHandle::WORLD => Some(&self.world),
            TeamHandle::SHARED => Some(&self.shared),
            // SAFETY: the program may pass only a handle that it has been given and has not destroyed.
            TeamHandle(address) => Some(unsafe { &*std::ptr::with_exposed_provenance(address) }),
        }
    }

    /// Makes a team of the PEs with these `ranks` in `parent`. Every PE of the parent must call it, member or not.
    pub fn split(
        &self,
        local: &LocalPe,
        parent: &Team,
        ranks: impl Iterator<Item = usize>,
        contexts: c_int,
    ) -> TeamHandle {
        let tag = tag_of(&[parent.group.tag, parent.splits.fetch_add(1, Relaxed)]);
        let members: Arc<[u32]> = ranks.map(|rank| parent.group.members[rank]).collect();
        if !members.contains(&(local.me as u32)) {
            return TeamHandle::INVALID;
        }
        let team = Arc::new(Team::new(local, tag, members, contexts));
        let address = Arc::as_ptr(&team).expose_provenance();
        lock(&self.created).insert(address, team);
        TeamHandle(address)
    }

    /// Returns whether it was a team that the program created.
    pub fn destroy(&self, handle: TeamHandle) -> bool {
        lock(&self.created).remove(&handle.0).is_some()
    }
}
