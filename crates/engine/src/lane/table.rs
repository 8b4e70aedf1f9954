//! An engine's lanes, by their keys in the poller.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use polyrail_proto::pairing::{Failure, FailureKind};

use super::context::Context;
use super::drive::Lane;
use crate::base::poller::Key;
use crate::base::sync::{read, write};

#[derive(Default)]
pub(crate) struct LaneTable(RwLock<BTreeMap<Key, Arc<Lane>>>);

impl LaneTable {
    pub(super) fn insert(&self, lane: &Arc<Lane>) {
        write(&self.0).insert(lane.key(), Arc::clone(lane));
    }

    pub(super) fn remove(&self, key: Key) {
        let removed = write(&self.0).remove(&key);
        // It may hold the last reference to its link, which is not to be dropped under this lock.
        drop(removed);
    }

    pub fn get(&self, key: Key) -> Option<Arc<Lane>> {
        read(&self.0).get(&key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Lane>> {
        read(&self.0).values().cloned().collect()
    }

    /// Closes the accepted connections whose handshakes are too old or too many.
    pub fn expire_handshakes(&self, context: &Context) {
        while let Some(key) = context.inbound_lanes.take_expired(context.now()) {
            if let Some(lane) = self.get(key) {
                lane.close(context, Failure::new(FailureKind::Silent, "it did not finish its handshake"));
            }
        }
    }
}
