//! The local regions that a batch names.

use std::collections::BTreeMap;
use std::sync::Arc;

use polyrail_proto::RegionId;

use super::registered::Memory;

/// Most batches name one, which takes no allocation. A clone costs the same however many there are.
#[derive(Clone, Debug, Default)]
pub(crate) struct Locals {
    first: Option<Arc<Memory>>,
    others: Option<Arc<BTreeMap<RegionId, Arc<Memory>>>>,
}

impl Locals {
    pub fn add(&mut self, memory: &Arc<Memory>) {
        if self.first.is_none() {
            self.first = Some(Arc::clone(memory));
        } else if !self.contains(memory.id) {
            Arc::make_mut(self.others.get_or_insert_default()).insert(memory.id, Arc::clone(memory));
        }
    }

    pub fn contains(&self, region: RegionId) -> bool {
        self.first.iter().any(|first| first.id == region) || self.others.iter().any(|it| it.contains_key(&region))
    }

    pub fn revoked(&self) -> Option<&Memory> {
        self.iter().find(|memory| memory.is_revoked())
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Memory> {
        let others = self.others.iter().flat_map(|others| others.values());
        self.first.iter().chain(others).map(|memory| &**memory)
    }
}
