//! Address ranges that we have mapped.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use crate::fork::{Origin, Unshared};

pub(super) const HUGE_PAGE: usize = 2 << 20;
const MADV_COLLAPSE: i32 = 25;

/// Owns a mapping. A forked child does not inherit it.
#[derive(Debug)]
pub(crate) struct Mapping {
    base: usize,
    len: usize,
    origin: Origin,
}

/// Shared memory with no name in any file system, whose size nobody can change.
pub(crate) fn sealed_memfd(name: &str, len: usize) -> io::Result<Unshared<OwnedFd>> {
    let file = Unshared::new(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}

impl Mapping {
    /// Reserves `len` bytes, aligned for huge pages if that many could use one, and lets `fill` map over them.
    pub(super) fn place(len: usize, fill: impl FnOnce(*mut c_void) -> io::Result<()>) -> io::Result<Self> {
        // SAFETY: `sysconf` only returns a number.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { page };
        let len = len.max(1).checked_next_multiple_of(page).ok_or(io::ErrorKind::OutOfMemory)?;
        let padded = len.checked_add(align).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks a free range, and only its surplus ends are unmapped.
        let base = unsafe {
            let start = rustix::mm::mmap_anonymous(std::ptr::null_mut(), padded, ProtFlags::empty(), flags)?;
            let lead = start.addr().next_multiple_of(align) - start.addr();
            _ = rustix::mm::munmap(start, lead);
            _ = rustix::mm::munmap(start.byte_add(lead + len), align - lead);
            start.byte_add(lead)
        };
        let mapping = Self { base: base.expose_provenance(), len, origin: Origin::here() };
        fill(base)?;
        mapping.advise(0, len, libc::MADV_DONTFORK)?;
        Ok(mapping)
    }

    pub fn anonymous(len: usize) -> io::Result<Self> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: it replaces only the range that `place` reserved.
        Self::place(len, |at| Ok(unsafe { rustix::mm::mmap_anonymous(at, len.max(1), protection, flags) }.map(drop)?))
    }

    pub fn of_file(file: BorrowedFd, len: usize, writable: bool) -> io::Result<Self> {
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces only the range that `place` reserved.
        Self::place(len, |at| Ok(unsafe { rustix::mm::mmap(at, len.max(1), protection, flags, file, 0) }.map(drop)?))
    }

    /// Maps all of a peer's memfd, and returns its size too. It must be sealed against shrinking, or the peer could
    /// make our loads raise a signal.
    pub fn of_peer(file: &OwnedFd, writable: bool) -> io::Result<(Self, usize)> {
        if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the peer's shared memory is not sealed"));
        }
        let len = rustix::fs::fstat(file)?.st_size as usize;
        Ok((Self::of_file(file.as_fd(), len, writable)?, len))
    }

    pub fn base(&self) -> usize {
        self.base
    }

    /// Only for advice that keeps the contents, or for a range that nothing is using.
    pub fn advise(&self, offset: usize, len: usize, advice: i32) -> io::Result<()> {
        assert!(offset + len <= self.len);
        // SAFETY: the range is ours, and no reference covers bytes that the advice could drop.
        let status = unsafe { libc::madvise(std::ptr::with_exposed_provenance_mut(self.base + offset), len, advice) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Faults every page in, as huge pages where the kernel will give them.
    pub(super) fn populate(&self, shared: bool) -> io::Result<()> {
        _ = self.advise(0, self.len, libc::MADV_HUGEPAGE);
        // Shared memory often gets no huge page on a fault, but one small page is enough to collapse around.
        for offset in (0..self.len / HUGE_PAGE).map(|page| page * HUGE_PAGE).take_while(|_| shared) {
            let collapsed =
                self.advise(offset, 1, libc::MADV_POPULATE_WRITE).and(self.advise(offset, HUGE_PAGE, MADV_COLLAPSE));
            if collapsed.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL)) {
                break;
            }
        }
        match self.advise(0, self.len, libc::MADV_POPULATE_WRITE) {
            // Before Linux 5.14 the pages come in on first use.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            result => result,
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.origin.is_here() {
            // SAFETY: the range is ours, and its users keep us alive.
            _ = unsafe { rustix::mm::munmap(std::ptr::with_exposed_provenance_mut(self.base), self.len) };
        }
    }
}
