//! Synchronization: no member leaves until all have entered.

use super::subgroup::Subgroup;
use super::{Group, Messenger, reduce};
use crate::memory::Span;

#[inline]
pub fn sync(messenger: &Messenger, group: &Group) {
    sync_around(messenger, group, || ());
}

/// Hides the time of some `work`, which no other PE may depend on, behind the wait.
#[inline]
pub fn sync_around<T>(messenger: &Messenger, group: &Group, work: impl FnOnce() -> T) -> T {
    if group.hierarchy.is_none() {
        return disseminate(&group.whole(messenger), work);
    }
    // A reduction of nothing goes through the hosts' leaders.
    reduce(messenger, group, Span::EMPTY, Span::EMPTY);
    work()
}

/// The dissemination barrier: after each step, a PE has heard of twice as many others.
/// `work` runs while the first message is on its way.
#[inline]
fn disseminate<T>(all: &Subgroup, work: impl FnOnce() -> T) -> T {
    let len = all.len();
    let pe_at = |rank: usize| all.pe(if rank < len { rank } else { rank - len });
    let send = |distance| {
        if distance < len {
            all.messenger.send(pe_at(all.rank + distance), all.tag, Span::EMPTY);
        }
    };
    let mut distance = 1;
    send(distance);
    let value = work();
    while distance < len {
        let from = pe_at(all.rank + len - distance);
        all.check_len(from, all.messenger.receive_len(from, all.tag), 0);
        distance *= 2;
        send(distance);
    }
    value
}
