//! Ending all access to a region.

use std::sync::atomic::Ordering::SeqCst;

use polyrail_proto::RegionId;

use super::shared::Shared;
use crate::base::sync::wait_until;
use crate::memory::registered::Memory;

/// Ends all access to a region and its aliases: by peers, by our own transfers, and by devices.
pub(crate) fn revoke(shared: &Shared, memory: &Memory) {
    memory.revoke();
    for alias in memory.aliases() {
        revoke(shared, &alias);
    }
    // A transfer counts itself before it checks its regions, so one that is not counted here will be refused.
    if memory.users.load(SeqCst) > 0 {
        end_transfers(shared, memory.id);
    }
    shared.rails.deregister(memory);
    shared.table.remove(memory.id);
    if memory.backing.share.strong_count() > 0 {
        shared.tidy_soon();
    }
}

/// Cancels our own transfers that have a region as their local end, and waits for them.
fn end_transfers(shared: &Shared, region: RegionId) {
    let copies = shared.local_copies.stop_users_of(region);
    wait_until(|| copies.iter().all(|completion| completion.has_ended()));
    let links = shared.links.all();
    let users: Vec<_> = links.iter().map(|link| link.cancel_users_of(shared, region)).collect();
    for (link, users) in links.iter().zip(users) {
        // Doing the timer's work here keeps this safe to call from a waker, on the only worker.
        wait_until(|| {
            let ended = users.iter().all(|completion| completion.has_ended());
            if !ended {
                link.on_timer(shared);
            }
            ended
        });
    }
}
