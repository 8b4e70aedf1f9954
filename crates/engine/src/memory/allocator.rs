//! Where an engine's own memory comes from.

mod budget;
mod control_group;

use std::any::Any;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, io};

use rustix::fs::SealFlags;

use self::budget::Reservation;
pub(crate) use self::budget::forget_reservations;
use super::{Backing, Mapping, Medium, sealed_memfd};
use crate::SharedMemory;
use crate::fork::Unshared;
use crate::rail::Roster;

/// A smaller region is not worth a descriptor, since it is copied about as fast without a mapping.
const WORTH_SHARING: usize = 1 << 20;

/// A source of zeroed memory, faulted in, with huge pages where the kernel has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Allocator {
    /// Anonymous shared memory. Peers on this host map it read-only, which is the fastest way to copy from it.
    #[default]
    Memfd,
    /// Private anonymous memory.
    Mmap,
    /// A System V segment, marked for removal at once so that it cannot outlive the process.
    Sysv,
    /// Memory that UCX allocates and registers. The `ucx` rail uses that registration, and other rails make their own.
    Ucx,
}

impl Allocator {
    fn name(self) -> &'static str {
        match self {
            Self::Memfd => "memfd",
            Self::Mmap => "mmap",
            Self::Sysv => "sysv",
            Self::Ucx => "ucx",
        }
    }

    /// The memory, and what keeps it.
    pub(crate) fn allocate(self, roster: &Roster, len: usize) -> io::Result<(Backing, Arc<dyn Any + Send + Sync>)> {
        let (backing, Mappable { keeper, file, mut reservation, .. }) = self.allocate_mappable(roster, len)?;
        let Some(mapping) = keeper.downcast_ref::<Mapping>() else {
            // SAFETY: UCX has allocated these bytes, and nothing else uses them yet. This also faults the pages in.
            unsafe { std::ptr::with_exposed_provenance_mut::<u8>(backing.base).write_bytes(0, len) };
            reservation.touched(len)?;
            return Ok((backing, Arc::new((keeper, reservation))));
        };
        mapping.populate(self != Self::Mmap, |bytes| reservation.touched(bytes))?;
        // The seal leaves our mapping the only writable one that there can ever be.
        let seal = SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        let file =
            file.filter(|file| len >= WORTH_SHARING && rustix::fs::fcntl_add_seals(file, seal).is_ok()).map(Arc::new);
        let share = file.as_ref().map(Arc::downgrade).unwrap_or_default();
        Ok((Backing { share, ..backing }, Arc::new((keeper, file, reservation))))
    }

    /// The same, neither faulted in nor sealed against other writable mappings, and not zeroed if it is from UCX.
    pub(crate) fn allocate_mappable(self, roster: &Roster, len: usize) -> io::Result<(Backing, Mappable)> {
        let reservation = Reservation::new(len)?;
        let (mut file, mut segment) = (None, None);
        let mapping = match self {
            Self::Ucx => {
                return roster
                    .allocate_with_ucx(len)
                    .map(|(backing, keeper)| (backing, Mappable { keeper, file, segment, reservation }));
            }
            Self::Mmap => Mapping::anonymous(len)?,
            Self::Sysv => attach_segment(len, segment.insert(-1))?,
            Self::Memfd => {
                Mapping::of_file(file.insert(sealed_memfd("polyrail-region", len.max(1))?).as_fd(), len, true)?
            }
        };
        Ok((
            Backing::new(Medium::Host, mapping.base(), len),
            Mappable { keeper: Arc::new(mapping), file, segment, reservation },
        ))
    }
}

/// Memory, and what other processes can map it by.
pub(crate) struct Mappable {
    /// Our mapping, or the handle of UCX.
    keeper: Arc<dyn Any + Send + Sync>,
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

impl fmt::Display for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for Allocator {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = [Self::Memfd, Self::Mmap, Self::Sysv, Self::Ucx]
            .into_iter()
            .find(|it| it.name().eq_ignore_ascii_case(text));
        known.ok_or_else(|| format!("{text:?} is not an allocator; the allocators are memfd, mmap, sysv and ucx"))
    }
}
