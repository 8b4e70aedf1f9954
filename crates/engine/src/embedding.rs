//! What a communication library needs when it is built on the engine, as OpenSHMEM is.

use std::os::fd::BorrowedFd;

use crate::memory::{Backing, Mappable};
use crate::{Allocator, Engine, Error, ErrorKind, Region, Result, Rights};

/// How other processes on this host can map a region from [`Engine::allocate_mappable`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum SharedMemory<'a> {
    /// A memfd of a sealed size.
    File(BorrowedFd<'a>),
    /// The id of a System V segment.
    Segment(i32),
}

impl Region {
    /// How to map it, if it is from [`Engine::allocate_mappable`] and its allocator's memory can be shared.
    pub fn shared_memory(&self) -> Option<SharedMemory<'_>> {
        self.shared.origin.check().ok()?;
        self.owner.downcast_ref::<Mappable>()?.shared_memory()
    }
}

impl Engine {
    /// Allocates and registers zeroed memory that peers may read and write, and that processes on this host may map
    /// writable through [`Region::shared_memory`]. Deregistering does not revoke such a mapping.
    ///
    /// Its pages come in on first use, so a large one costs nothing until then.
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
    pub unsafe fn register_local(&self, base: *mut u8, len: usize) -> Result<Region> {
        self.insert(Backing::plain(base, len), Rights::None, ())
    }

    /// Has each later notification passed to `handler` instead of being queued. It can be called once.
    ///
    /// The sender's transfer ends only after the handler has returned. The handler runs on whichever thread drives the
    /// lane, and holds that lane up: it must be quick, and must not call the engine.
    pub fn handle_notifications(&self, handler: impl Fn(&[u8]) + Send + Sync + 'static) -> Result<()> {
        self.shared.check_open()?;
        let taken = self.shared.inbox.handler.set(Box::new(handler));
        taken.map_err(|_| Error::new(ErrorKind::Invalid, "the engine already has a handler for notifications"))
    }

    /// Serves peers' small requests on this thread without waiting, and returns whether there were any.
    ///
    /// It is never needed, but calling it while polling for a peer's write saves waking a worker. Requests that come
    /// after the last call may wait a millisecond, unless [`stop_serving`](Engine::stop_serving) follows it.
    pub fn serve(&self) -> bool {
        self.shared.origin.is_here() && self.shared.attendant.attend(&self.shared, self.shared.now())
    }

    /// Leaves peers to the workers again. Call it before sleeping.
    pub fn stop_serving(&self) {
        if self.shared.origin.is_here() {
            self.shared.attendant.leave(&self.shared);
        }
    }
}
