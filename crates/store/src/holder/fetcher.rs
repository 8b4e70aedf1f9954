//! The thread that copies pieces here from other holders.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use polyrail::Region;

use super::state::Holder;
use crate::transfer::buffers::Buffers;
use crate::transfer::mover::{Mover, Read};
use crate::transfer::request::Target;
use crate::wire::Fetch;

/// Fetches are made and reported in groups that take about this long. A holder that stops in the middle of a drain
/// loses the group that is under way, and none before it.
const GROUP_TIME: Duration = Duration::from_millis(50);
const SMALLEST_GROUP: u64 = 256 << 10;
const LARGEST_GROUP: u64 = 256 << 20;

pub fn fetch_forever(holder: &Holder, arrivals: &Receiver<(Fetch, Arc<Region>)>) {
    let mut mover = Mover::default();
    let mut queue = VecDeque::new();
    let mut group_bytes = SMALLEST_GROUP;
    loop {
        if queue.is_empty() {
            let Ok(first) = arrivals.recv() else { return };
            queue.push_back(first);
        }
        queue.extend(arrivals.try_iter());

        // Two fetches may have been sent under different layouts, in which one number means different mounts.
        mover.mounts.reset();
        let mut group = Vec::new();
        let mut bytes = 0;
        while let Some(next) = queue.pop_front_if(|(fetch, _)| {
            bytes < group_bytes
                && (mover.mounts.learn_if_consistent(&holder.context.engine, &fetch.mounts) || bytes == 0)
        }) {
            bytes += next.0.len.max(1);
            group.push(next);
        }

        let began = Instant::now();
        let whole = fetch(holder, &mut mover, &group);
        if began.elapsed() > 2 * GROUP_TIME {
            group_bytes = SMALLEST_GROUP.max(group_bytes / 2);
        } else if began.elapsed() < GROUP_TIME && bytes >= group_bytes {
            group_bytes = LARGEST_GROUP.min(group_bytes * 2);
        }
        // A source that has stalled would otherwise hold up the queue once for each group that it is in.
        let stalled = mover.mounts.avoided();
        mover.mounts.forget_old_problems();
        let is_hopeless = |fetch: &Fetch| fetch.mounts.iter().all(|mount| stalled.contains(&mount.holder));
        let (hopeless, rest): (VecDeque<_>, _) = match whole.len() == group.len() {
            true => (VecDeque::new(), queue),
            false => queue.into_iter().partition(|(fetch, _)| is_hopeless(fetch)),
        };
        queue = rest;
        holder.change(|state| {
            for (index, (fetch, _)) in group.iter().chain(&hopeless).enumerate() {
                state.ledger.fetched(fetch.task, whole.binary_search(&index).is_ok());
            }
        });
    }
}

/// Returns the indices of those that arrived whole, in order.
fn fetch(holder: &Holder, mover: &mut Mover, fetches: &[(Fetch, Arc<Region>)]) -> Vec<usize> {
    let (mut buffers, mut reads, mut indices) = (Buffers::new(&holder.context.engine), Vec::new(), Vec::new());
    for (index, (fetch, region)) in fetches.iter().enumerate() {
        let target = Target::Region { region, offset: fetch.offset as usize, len: fetch.len as usize };
        let chosen = mover.mounts.choose(&holder.context, &fetch.from, fetch.start, fetch.len, fetch.task);
        if let (Ok(Some(pieces)), Ok(spans)) = (chosen, buffers.add_targets([(fetch.start, target)])) {
            reads.push(Read { pieces, spans });
            indices.push(index);
        }
    }
    let outcomes = mover.read(&holder.context, &mut buffers, &reads, 0);
    indices.into_iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok()).map(|(index, _)| index).collect()
}
