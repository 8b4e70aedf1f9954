//! Where an engine's own memory comes from.

mod budget;
mod control_group;

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::SealFlags;

use self::budget::Reservation;
use super::backing::Backing;
use super::mapping::{Mapping, sealed_memfd};
use super::medium::Medium;
use crate::base::allocator::Allocator;
use crate::base::fork::Unshared;

/// Allocates this many bytes with UCX, and gives what keeps them.
pub(crate) type UcxAllocator<'a> = &'a dyn Fn(usize) -> io::Result<(Backing, Arc<dyn Any + Send + Sync>)>;

/// A smaller region is not worth a descriptor, since it is copied about as fast without a mapping.
const WORTH_SHARING: usize = 1 << 20;

impl Allocator {
    /// The memory, and what keeps it.
    pub(crate) fn allocate(
        self,
        from_ucx: UcxAllocator,
        len: usize,
    ) -> io::Result<(Backing, Arc<dyn Any + Send + Sync>)> {
        let (backing, Mappable { owner, file, mut reservation, .. }) = self.allocate_mappable(from_ucx, len)?;
        let Some(mapping) = owner.downcast_ref::<Mapping>() else {
            // SAFETY: UCX has allocated these bytes, and nothing else uses them yet. This also faults the pages in.
            unsafe { std::ptr::with_exposed_provenance_mut::<u8>(backing.base).write_bytes(0, len) };
            reservation.touched(len)?;
            return Ok((backing, Arc::new((owner, reservation))));
        };
        mapping.populate(self != Self::Mmap, |bytes| reservation.touched(bytes))?;
        // The seal leaves our mapping the only writable one that there can ever be.
        let seal = SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        let file =
            file.filter(|file| len >= WORTH_SHARING && rustix::fs::fcntl_add_seals(file, seal).is_ok()).map(Arc::new);
        let share = file.as_ref().map(Arc::downgrade).unwrap_or_default();
        Ok((Backing { share, ..backing }, Arc::new((owner, file, reservation))))
    }

    /// The same, neither faulted in nor sealed against other writable mappings, and not zeroed if it is from UCX.
    pub(crate) fn allocate_mappable(self, from_ucx: UcxAllocator, len: usize) -> io::Result<(Backing, Mappable)> {
        let reservation = Reservation::new(len)?;
        let (mut file, mut segment) = (None, None);
        let mapping = match self {
            Self::Ucx => {
                return from_ucx(len).map(|(backing, owner)| (backing, Mappable { owner, file, segment, reservation }));
            }
            Self::Mmap => Mapping::anonymous(len)?,
            Self::Sysv => attach_segment(len, segment.insert(-1))?,
            Self::Memfd => {
                Mapping::of_file(file.insert(sealed_memfd("polyrail-region", len.max(1))?).as_fd(), len, true)?
            }
        };
        Ok((
            Backing::new(Medium::Host, mapping.base(), len),
            Mappable { owner: Arc::new(mapping), file, segment, reservation },
        ))
    }
}

/// Memory, and what other processes can map it by.
pub(crate) struct Mappable {
    /// Our mapping, or the handle of UCX.
    owner: Arc<dyn Any + Send + Sync>,
    file: Option<Unshared<OwnedFd>>,
    segment: Option<i32>,
    reservation: Reservation,
}

impl Mappable {
    pub fn shared_memory(&self) -> Option<SharedMemory<'_>> {
        self.file.as_ref().map(|file| SharedMemory::File(file.as_fd())).or(self.segment.map(SharedMemory::Segment))
    }
}

fn attach_segment(len: usize, segment: &mut i32) -> io::Result<Mapping> {
    // SAFETY: the segment is new, and replaces only the range that `place` reserved.
    Mapping::place(len, |at| unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, len.max(1), libc::IPC_CREAT | 0o600);
        *segment = id;
        let attached = id >= 0 && libc::shmat(id, at, libc::SHM_REMAP) == at;
        let result = if attached { Ok(()) } else { Err(io::Error::last_os_error()) };
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        result
    })
}

/// How other processes on this host can map a region from [`Engine::allocate_mappable`](crate::Engine::allocate_mappable).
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
