//! The handle to a mount.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use polyrail::Region;
use polyrail::internal::lock;

use super::memory::Mounted;
use super::state::{Holder, POLL_INTERVAL, Progress};
use crate::net::masters::DialFailure;
use crate::{Error, ErrorKind, Result, Unmounted};

/// Long enough for the master to notice that the holder with our name has died.
const NAME_WAIT: Duration = Duration::from_secs(2);

/// Memory that is lent to the pool. Dropping the handle moves its objects to other mounts, for at most the store's
/// [drain time](crate::StoreBuilder::drain), and then takes the memory back.
#[must_use = "dropping a mount unmounts it"]
pub struct Mount {
    holder: Arc<Holder>,
    id: u64,
    region: Arc<Region>,
}

impl Mount {
    pub(crate) fn new(holder: &Arc<Holder>, region: Region) -> Result<Self> {
        let region = Arc::new(region);
        // Before the lock is taken, since registering with an RDMA device takes time in proportion to the size.
        let mounted = Mounted::new(&holder.context.engine, &region)?;
        let id = holder.change(|state| {
            if state.close_by.is_some() {
                return Err(Error::closed());
            }
            let mount = state.memory.add(mounted);
            let id = mount.id;
            state.progress.insert(id, Progress::default());
            state.ledger.mount(mount);
            state.failure = None;
            Ok(id)
        })?;
        holder.changed.notify_all();
        let mount = Self { holder: Arc::clone(holder), id, region };
        holder.await_acceptance(id)?;
        Ok(mount)
    }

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

    /// Moves its objects to wherever there is room, however long that takes, and then takes the memory back, which it
    /// also does on an error. Pinned objects go first and then the hottest, and each may evict colder ones.
    pub fn unmount(self) -> Result<Unmounted> {
        Self::unmount_all(vec![self])
    }

    /// [Unmounts](Mount::unmount) it, and gives up on what has not moved after `limit`. With zero, nothing moves.
    pub fn unmount_within(self, limit: Duration) -> Result<Unmounted> {
        self.holder.unmount_within(&[self.id], limit)
    }

    /// [Unmounts](Mount::unmount) several, moving nothing from one of them to another.
    pub fn unmount_all(mounts: Vec<Mount>) -> Result<Unmounted> {
        let by_holder = || mounts.chunk_by(|a, b| Arc::ptr_eq(&a.holder, &b.holder));
        let ids = |mounts: &[Mount]| mounts.iter().map(Mount::id).collect::<Vec<_>>();
        by_holder().try_for_each(|mounts| mounts[0].holder.begin_drain(&ids(mounts)))?;
        let outcomes: Vec<_> = by_holder().map(|mounts| mounts[0].holder.unmount_drained(&ids(mounts))).collect();
        let mut total = Unmounted::default();
        for outcome in outcomes {
            total.add(outcome?);
        }
        Ok(total)
    }
}

impl Holder {
    fn await_acceptance(&self, mount: u64) -> Result<()> {
        let started = Instant::now();
        let mut untroubled_at = started;
        let mut state = lock(&self.state);
        loop {
            match (state.progress.get(&mount), &state.failure) {
                (None, _) => return Err(Error::closed()),
                (Some(progress), _) if progress.accepted => return Ok(()),
                _ if started.elapsed() > self.context.timeout.max(self.context.master_wait) => {
                    return Err(Error::new(ErrorKind::TimedOut, "the master did not take the mount in time"));
                }
                (_, None) => untroubled_at = Instant::now(),
                (_, Some(DialFailure { electing: true, .. })) => {}
                (_, Some(DialFailure { error, .. })) => {
                    let patience =
                        if error.kind() == ErrorKind::NameTaken { NAME_WAIT } else { self.context.master_wait };
                    if untroubled_at.elapsed() >= patience {
                        return Err(error.clone());
                    }
                }
            }
            state = self.pause(state, POLL_INTERVAL);
        }
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // Losses are logged, and there is nobody to give an error to.
        _ = self.holder.unmount_within(&[self.id], self.holder.context.drain);
    }
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mount").field("id", &self.id).field("len", &self.len()).finish()
    }
}
