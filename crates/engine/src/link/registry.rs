//! An engine's links: one for each incarnation that it has met.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, RwLock};

use polyrail_proto::wire::Card;
use polyrail_proto::{LaneId, Time};

use super::Link;
use crate::progress::nanos;
use crate::shared::Shared;
use crate::sync::{lock, read, wait_until, write};

/// Nothing tells a dead peer from one that is cut off, so fences owed to dropped links are kept up to this many.
const MOST_DEBTS: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Links {
    by_incarnation: RwLock<HashMap<u64, Arc<Link>>>,
    made: AtomicU64,
    /// The fences that dropped links owed, by incarnation, oldest first. Changed only with the table locked.
    debts: Mutex<VecDeque<(u64, Vec<LaneId>)>>,
}

impl Links {
    /// The link to this card's engine, with one more handle counted. Its first lanes start to open.
    pub fn meet(&self, shared: &Shared, card: &Arc<Card>, dialled: Option<SocketAddr>) -> Arc<Link> {
        let mut links = write(&self.by_incarnation);
        let link = Arc::clone(links.entry(card.incarnation).or_insert_with(|| {
            let first_lane = (self.made.fetch_add(1, Relaxed) + 1) << 32;
            let link = Link::new(shared, Arc::clone(card), dialled, first_lane);
            let mut debts = lock(&self.debts);
            let debt =
                debts.iter().position(|(owed_to, _)| *owed_to == card.incarnation).and_then(|at| debts.remove(at));
            lock(&link.state).initiator.inherit(debt.map(|(_, lanes)| lanes).unwrap_or_default());
            Arc::new(link)
        }));
        link.add_handle();
        drop(links);
        link.learn(shared, Arc::clone(card), dialled);
        _ = link.report(shared, |state, now| shared.check_open().map(|()| state.initiator.wake(now)));
        link.act(shared);
        link
    }

    pub fn all(&self) -> Vec<Arc<Link>> {
        read(&self.by_incarnation).values().cloned().collect()
    }

    /// The links to tend now. The timer is set for the others.
    pub fn due(&self, shared: &Shared, now: Time) -> Vec<Arc<Link>> {
        let (mut due, mut next) = (Vec::new(), u64::MAX);
        for link in read(&self.by_incarnation).values() {
            match link.due.load(SeqCst) {
                at if at <= nanos(now) => due.push(Arc::clone(link)),
                at => next = next.min(at),
            }
        }
        shared.poller.wake_by(now, Time::from_nanos(next));
        due
    }

    /// Closes a link that has no handle and no transfer.
    pub fn retire_if_unused(&self, shared: &Shared, link: &Arc<Link>) {
        if link.handles.load(SeqCst) > 0 {
            return;
        }
        let mut links = write(&self.by_incarnation);
        link.report(shared, |state, now| {
            if link.handles.load(SeqCst) > 0 || state.initiator.active() > 0 {
                return;
            }
            state.initiator.shut_down(now);
            if links.get(&link.incarnation).is_some_and(|known| Arc::ptr_eq(known, link)) {
                links.remove(&link.incarnation);
                self.remember(link.incarnation, state.initiator.owed_fences());
            }
        });
        drop(links);
        link.act(shared);
    }

    fn remember(&self, incarnation: u64, owed_fences: Vec<LaneId>) {
        let mut debts = lock(&self.debts);
        debts.extend(Some((incarnation, owed_fences)).filter(|(_, lanes)| !lanes.is_empty()));
        if debts.len() > MOST_DEBTS {
            debts.pop_front();
        }
    }

    pub fn close(&self, shared: &Shared) {
        for link in self.all() {
            link.shut_down(shared);
            // Another thread may have taken over some of the closing.
            wait_until(|| lock(&link.state).lanes.is_empty());
        }
        write(&self.by_incarnation).clear();
    }
}

impl Link {
    pub fn add_handle(&self) {
        self.handles.fetch_add(1, SeqCst);
    }

    pub fn drop_handle(&self, shared: &Shared) {
        if self.handles.fetch_sub(1, SeqCst) == 1 {
            self.wake_by(shared, shared.now(), shared.now());
        }
    }
}
