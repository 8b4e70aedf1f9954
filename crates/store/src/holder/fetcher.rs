//! The thread that copies pieces here from other holders.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use polyrail::Region;

use super::Holder;
use crate::client::{Buffers, Data, Read, Target};
use crate::wire::Fetch;

pub fn run(holder: &Holder, queue: &Receiver<(Fetch, Arc<Region>)>) {
    let mut data = Data::default();
    while let Ok(first) = queue.recv() {
        let fetches: Vec<_> = std::iter::once(first).chain(queue.try_iter()).collect();
        let mut whole = vec![false; fetches.len()];
        // Two fetches may have been sent under different layouts, in which one number means different sites.
        let mut from = 0;
        while from < fetches.len() {
            data.sites.reset();
            let agree = |(fetch, _): &&(Fetch, _)| data.sites.learn_if_consistent(&holder.context.engine, &fetch.sites);
            let count = fetches[from..].iter().take_while(agree).count().max(1);
            for index in fetch(holder, &mut data, &fetches[from..from + count]) {
                whole[from + index] = true;
            }
            from += count;
        }
        let tasks: Vec<_> = fetches.into_iter().map(|(fetch, _)| fetch.task).collect();
        holder.change(|state| tasks.into_iter().zip(whole).for_each(|(task, whole)| state.ledger.fetched(task, whole)));
    }
}

/// Returns the indices of those that arrived whole.
fn fetch(holder: &Holder, data: &mut Data, fetches: &[(Fetch, Arc<Region>)]) -> Vec<usize> {
    let (mut buffers, mut reads, mut indices) = (Buffers::new(&holder.context.engine), Vec::new(), Vec::new());
    for (index, (fetch, region)) in fetches.iter().enumerate() {
        let target = Target::Region { region, offset: fetch.offset as usize, len: fetch.len as usize };
        let chosen = data.sites.choose(&holder.context, &fetch.from, fetch.start, fetch.len, fetch.task);
        if let (Ok(Some(pieces)), Ok(spans)) = (chosen, buffers.add_targets([(fetch.start, target)])) {
            reads.push(Read { pieces, spans });
            indices.push(index);
        }
    }
    let outcomes = data.read(&holder.context, &mut buffers, &reads, 0);
    data.sites.forgive();
    indices.into_iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok()).map(|(index, _)| index).collect()
}
