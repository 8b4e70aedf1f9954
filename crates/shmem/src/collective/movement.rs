//! The collectives that only move data.

use super::group::rank_among;
use super::subgroup::{EAGER_LIMIT, Sink, Subgroup};
use super::{Group, Messenger, sync};
use crate::memory::Span;
use crate::rma::Context;

/// Sends the root's `data` into everyone else's.
pub fn broadcast(messenger: &Messenger, group: &Group, root: usize, data: Span) {
    let Some(hierarchy) = &group.hierarchy else { return broadcast_flat(&group.whole(messenger), root, data) };
    // The root stands in for its host's leader.
    let hosts = &messenger.local.hosts;
    let root_pe = group.members[root];
    let or_root = |pe: &u32| if hosts[*pe as usize] == hosts[root_pe as usize] { root_pe } else { *pe };
    let leaders: Vec<_> = hierarchy.leaders.iter().map(or_root).collect();
    for pes in [&leaders, &hierarchy.on_host] {
        if let Some(subgroup) = group.part(messenger, pes) {
            broadcast_flat(&subgroup, rank_among(pes, root_pe as usize).unwrap_or(0), data);
        }
    }
}

/// A parent leaves only when its children have entered. Otherwise a root could run ahead without limit, and fill their
/// memory with messages.
fn broadcast_flat(subgroup: &Subgroup, root: usize, data: Span) {
    let (parent, children) = subgroup.tree(root);
    if let Some(parent) = parent {
        subgroup.send_ack(parent);
    }
    if data.len() <= EAGER_LIMIT {
        subgroup.send_down_tree(root, data);
        children.for_each(|child| subgroup.await_ack(child));
    } else {
        // The acknowledgement that ends a rendezvous must not be confused with this one, so this one is taken first.
        children.for_each(|child| subgroup.await_ack(child));
        subgroup.send_down_tree(root, data);
    }
}

/// Given the length of this PE's part of a collect: where each member's part begins, and where the last ends.
pub fn gather_bounds(messenger: &Messenger, group: &Group, len: usize) -> Vec<usize> {
    let mut bounds = vec![0usize; group.members.len() + 1];
    bounds[group.rank + 1] = len;
    // SAFETY: they are integers, and the collective is done with them when it returns.
    let lengths = unsafe { Span::of_mut(&mut bounds[1..]) };
    all_gather(messenger, group, lengths, |rank| rank * size_of::<usize>());
    for index in 1..bounds.len() {
        bounds[index] = bounds[index].saturating_add(bounds[index - 1]);
    }
    bounds
}

/// Fills `all`, in which each member has its own part, from `bound(rank)` on.
/// After each step a PE has twice as many parts, beginning with its own and wrapping around.
pub fn all_gather(messenger: &Messenger, group: &Group, all: Span, bound: impl Fn(usize) -> usize) {
    let everyone = group.whole(messenger);
    let len = everyone.len();
    let parts = |first: usize, end: usize| all.part(bound(first), bound(end) - bound(first));
    // `count` parts from `first` on: those before the end of `all`, and those that wrap around.
    let run = |first: usize, count: usize| {
        [parts(first, (first + count).min(len)), parts(0, (first + count).saturating_sub(len))]
    };
    let mut distance = 1;
    while distance < len {
        let to = (group.rank + len - distance) % len;
        let from = (group.rank + distance) % len;
        let count = distance.min(len - distance);
        for (ours, theirs) in run(group.rank, count).into_iter().zip(run(from, count)) {
            match (ours.len(), theirs.len()) {
                (0, 0) => {}
                (_, 0) => everyone.send(to, ours),
                (0, _) => everyone.receive(from, Sink::Store(theirs)),
                _ => everyone.exchange(to, ours, from, Sink::Store(theirs)),
            }
        }
        distance *= 2;
    }
}

/// Has `put` send each member its share, between two barriers. It is given a context, a rank and that rank's PE.
pub fn all_to_all(messenger: &Messenger, group: &Group, mut put: impl FnMut(&Context, usize, usize)) {
    let context = Context::default();
    let len = group.members.len();
    sync(messenger, group);
    // Each begins with another, so that none is everybody's target at once.
    for distance in 1..=len {
        let rank = (group.rank + distance) % len;
        put(&context, rank, group.members[rank] as usize);
    }
    context.quiet(messenger.local);
    sync(messenger, group);
}
