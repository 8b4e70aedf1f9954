//! The PEs of a team or an active set, and how they are spread over hosts.

use std::sync::Arc;

use super::Messenger;
use super::subgroup::Subgroup;
use crate::transport::LocalPe;

/// PEs that make collectives together.
pub struct Group {
    /// What tells its messages from those of other groups.
    pub tag: u64,
    /// The world's number for each.
    pub members: Arc<[u32]>,
    /// This PE's index among them.
    pub rank: usize,
    /// Unless all are on one host, or each is on its own.
    pub(super) hierarchy: Option<Hierarchy>,
}

/// Barriers, broadcasts and reductions go through one leader on each host, so that few of their steps leave it.
pub(super) struct Hierarchy {
    /// The members on our host. The first is its leader.
    pub on_host: Vec<u32>,
    pub leaders: Vec<u32>,
}

/// A tag that every PE works out for itself. Its two lowest bits are left clear for flags, and it is never zero, which
/// is the tag of `shmem_finalize`.
pub fn tag_of(words: &[u64]) -> u64 {
    let mut hash = words.len() as u64;
    for word in words {
        // SplitMix64's output function.
        hash = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        hash ^= hash >> 31;
    }
    hash << 3 | 4
}

pub fn rank_among(pes: &[u32], pe: usize) -> Option<usize> {
    pes.iter().position(|member| *member as usize == pe)
}

impl Group {
    /// This PE must be a member.
    pub fn new(local: &LocalPe, tag: u64, members: Arc<[u32]>) -> Self {
        let mut hierarchy = Hierarchy { on_host: Vec::new(), leaders: Vec::new() };
        let mut has_leader = vec![false; local.pes];
        for &pe in members.iter() {
            let host = local.hosts[pe as usize];
            if !has_leader[host as usize] {
                has_leader[host as usize] = true;
                hierarchy.leaders.push(pe);
            }
            if host == local.hosts[local.me] {
                hierarchy.on_host.push(pe);
            }
        }
        let is_flat = hierarchy.leaders.len() == 1 || hierarchy.leaders.len() == members.len();
        let rank = rank_among(&members, local.me).expect("this PE is a member");
        Self { tag, members, rank, hierarchy: if is_flat { None } else { Some(hierarchy) } }
    }

    pub fn rank_of(&self, pe: usize) -> Option<usize> {
        rank_among(&self.members, pe)
    }

    #[inline]
    pub(super) fn whole<'a>(&'a self, messenger: &'a Messenger<'a>) -> Subgroup<'a> {
        Subgroup { messenger, tag: self.tag, pes: &self.members, rank: self.rank }
    }

    /// Some of its members, if this PE is among them.
    pub(super) fn part<'a>(&self, messenger: &'a Messenger<'a>, pes: &'a [u32]) -> Option<Subgroup<'a>> {
        Some(Subgroup { messenger, tag: self.tag, pes, rank: rank_among(pes, messenger.local.me)? })
    }
}
