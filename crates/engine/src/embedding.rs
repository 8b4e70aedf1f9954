//! What OpenSHMEM needs of the engine beyond its public interface. None of it is stable.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use crate::link::Link;
use crate::memory::{Backing, Mappable, sealed_memfd};
use crate::{Allocator, Engine, Error, ErrorKind, Region, Result, Rights, Transfer};

/// How other processes on this host can map a region from [`Engine::allocate_mappable`].
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
#[non_exhaustive]
pub enum SharedMemory<'a> {
    /// A memfd of a sealed size.
    File(BorrowedFd<'a>),
    /// The id of a System V segment.
    Segment(i32),
}

impl SharedMemory<'_> {
    /// Zeroed shared memory that is no region. It has no name in any file system, and its size is sealed.
    pub fn new_file(name: &str, len: usize) -> io::Result<OwnedFd> {
        sealed_memfd(name, len)?.try_clone()
    }
}

impl Region {
    /// How to map it, if it is from [`Engine::allocate_mappable`] and its allocator's memory can be shared.
    #[doc(hidden)]
    pub fn shared_memory(&self) -> Option<SharedMemory<'_>> {
        self.shared.origin.check().ok()?;
        self.owner.downcast_ref::<Mappable>()?.shared_memory()
    }
}

impl<T> Transfer<T> {
    /// Moves its bytes on this thread without waiting or yielding, and returns whether there were any.
    ///
    /// It is for a caller that polls in a loop of its own. If the loop stops, the workers take over in a millisecond.
    #[doc(hidden)]
    pub fn advance(&self) -> bool {
        let drive = |link: &Link| link.drive(&self.shared, self.shared.now(), self.id, self.small, true);
        self.shared.origin.is_here() && self.link.as_deref().is_some_and(drive)
    }
}

impl Engine {
    /// Allocates and registers memory that peers may read and write, and that processes on this host may map
    /// writable through [`Region::shared_memory`]. Deregistering does not revoke such a mapping.
    ///
    /// Its pages come in on first use, but all of them count against the limits on memory from the start. It is
    /// zeroed, unless it is from UCX.
    #[doc(hidden)]
    pub fn allocate_mappable(&self, allocator: Allocator, len: usize) -> Result<Region> {
        self.shared.check_open()?;
        let failed = |error| Error::system(format!("allocate {len} bytes with {allocator}"), error);
        let (backing, owner) = allocator.allocate_mappable(&self.shared.roster, len).map_err(failed)?;
        self.insert(backing, Rights::ReadWrite, owner)
    }

    /// Registers memory as the local end of transfers, without the look at the process's mappings that makes
    /// [`register_raw`](Engine::register_raw) too slow to call for each transfer. Peers have no right to it.
    ///
    /// # Safety
    /// As for `register_raw`. It must also be readable, and writable if a read is to land in it.
    #[doc(hidden)]
    pub unsafe fn register_local(&self, base: *mut u8, len: usize) -> Result<Region> {
        self.insert(Backing::plain(base, len), Rights::None, ())
    }

    /// Has each later notification passed to `handler` instead of being queued. It can be called once.
    ///
    /// The sender's transfer ends only after the handler has returned. The handler runs on whichever thread drives the
    /// lane, and holds that lane up: it must be quick, and must not call the engine.
    #[doc(hidden)]
    pub fn handle_notifications(&self, handler: impl Fn(&[u8]) + Send + Sync + 'static) -> Result<()> {
        self.shared.check_open()?;
        let taken = self.shared.inbox.handler.set(Box::new(handler));
        taken.map_err(|_| Error::new(ErrorKind::Invalid, "the engine already has a handler for notifications"))
    }

    /// Serves peers' small requests on this thread without waiting, and returns whether there were any.
    ///
    /// It is never needed, but calling it while polling for a peer's write saves waking a worker. Requests that come
    /// after the last call may wait a millisecond, unless [`stop_serving`](Engine::stop_serving) follows it.
    #[doc(hidden)]
    pub fn serve(&self) -> bool {
        self.shared.origin.is_here() && self.shared.attendant.attend(&self.shared, self.shared.now())
    }

    /// Leaves peers to the workers again. Call it before sleeping.
    #[doc(hidden)]
    pub fn stop_serving(&self) {
        if self.shared.origin.is_here() {
            self.shared.attendant.leave(&self.shared);
        }
    }
}
