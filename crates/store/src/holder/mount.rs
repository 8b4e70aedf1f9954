//! The handle to a mount.

use std::fmt;
use std::sync::Arc;

use polyrail::Region;

use super::Holder;
use crate::{Result, Unmounted};

/// Memory that is lent to the pool. Dropping the handle takes it back at once, with whatever is on it.
#[must_use = "dropping a mount unmounts it"]
pub struct Mount {
    pub(super) holder: Arc<Holder>,
    pub(super) id: u64,
    pub(super) region: Arc<Region>,
}

impl Mount {
    /// Its number among its holder's mounts.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Whether it has no bytes, which no mount has.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// Where it begins in this process.
    pub fn address(&self) -> usize {
        self.region.as_ptr().addr()
    }

    /// Moves its objects to wherever there is room, and then takes the memory back, which it also does on an error.
    /// Only pinned objects evict others to make room.
    pub fn unmount(self) -> Result<Unmounted> {
        Self::unmount_all(vec![self])
    }

    /// [Unmounts](Mount::unmount) several, moving nothing from one of a holder's to another.
    pub fn unmount_all(mounts: Vec<Mount>) -> Result<Unmounted> {
        let by_holder = || mounts.chunk_by(|a, b| Arc::ptr_eq(&a.holder, &b.holder));
        let ids = |mounts: &[Mount]| mounts.iter().map(Mount::id).collect::<Vec<_>>();
        by_holder().try_for_each(|mounts| mounts[0].holder.drain(&ids(mounts)))?;
        let mut outcome = Unmounted::default();
        for mount in &mounts {
            outcome.add(mount.holder.await_drained(mount.id)?);
        }
        Ok(outcome)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.holder.unmount(self.id);
    }
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mount").field("id", &self.id).field("len", &self.len()).finish()
    }
}
