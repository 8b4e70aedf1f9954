//! Mapping the memory of another PE on this host.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::null_mut;

use polyrail::SharedMemory;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use super::{Address, Span};

/// Tells another process on this host how to find some shared memory, and how to be sure that it has.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum MemoryHandle {
    Private,
    File { process: u32, descriptor: i32, device: u64, inode: u64 },
    SystemV { id: i32, namespace: u64 },
}

fn ipc_namespace() -> io::Result<u64> {
    Ok(std::fs::metadata("/proc/self/ns/ipc")?.ino())
}

impl MemoryHandle {
    pub fn of_file(file: BorrowedFd) -> Self {
        let Ok(stat) = rustix::fs::fstat(file) else { return Self::Private };
        Self::File {
            process: std::process::id(),
            descriptor: file.as_raw_fd(),
            device: stat.st_dev,
            inode: stat.st_ino,
        }
    }

    pub fn of_region(memory: Option<SharedMemory>) -> Self {
        match (memory, ipc_namespace()) {
            (Some(SharedMemory::File(file)), _) => Self::of_file(file),
            (Some(SharedMemory::Segment(id)), Ok(namespace)) => Self::SystemV { id, namespace },
            _ => Self::Private,
        }
    }

    /// Maps the first `len` bytes.
    pub fn map(self, len: usize) -> io::Result<Mapping> {
        match self {
            Self::Private => Err(io::Error::other("it is private memory")),
            Self::File { process, descriptor, device, inode } => {
                // Looked at before it is opened, since that number may be a stranger's in our namespace of processes.
                let path = format!("/proc/{process}/fd/{descriptor}");
                let found = std::fs::metadata(&path)?;
                if (found.dev(), found.ino()) != (device, inode) || found.len() < len as u64 {
                    return Err(io::Error::other("its process cannot be seen from this one"));
                }
                Mapping::of_file(File::options().read(true).write(true).open(path)?.as_fd(), len)
            }
            Self::SystemV { id, namespace } if namespace == ipc_namespace()? => Mapping::of_system_v(id, len),
            Self::SystemV { .. } => Err(io::Error::other("it is in another IPC namespace")),
        }
    }
}

/// Owns a writable, shared mapping, which a forked child does not inherit.
pub struct Mapping(Span);

impl Mapping {
    pub fn of_file(file: BorrowedFd, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free range.
        let base =
            unsafe { rustix::mm::mmap(null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0) };
        // SAFETY: that many bytes have just been mapped there.
        unsafe { Self::own(base?, len) }
    }

    fn of_system_v(id: i32, len: usize) -> io::Result<Self> {
        // SAFETY: a zeroed status is valid and is only filled in, and the kernel picks a free range.
        let (base, size) = unsafe {
            let mut status: libc::shmid_ds = std::mem::zeroed();
            libc::shmctl(id, libc::IPC_STAT, &mut status);
            (libc::shmat(id, null_mut(), 0), status.shm_segsz)
        };
        if base.addr() == usize::MAX {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: that many bytes have just been attached there.
        let mapping = unsafe { Self::own(base, size) }?;
        if size < len {
            return Err(io::Error::other("its segment is too small"));
        }
        Ok(mapping)
    }

    /// # Safety
    /// The range must be a writable mapping that nothing else will unmap.
    unsafe fn own(base: *mut libc::c_void, len: usize) -> io::Result<Self> {
        // SAFETY: the range stays mapped until this is dropped.
        let mapping = Self(unsafe { Address::of(base).span(len) });
        // SAFETY: the range is ours, and the advice keeps its contents.
        unsafe { rustix::mm::madvise(base, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    #[inline]
    pub fn pointer<T>(&self) -> *mut T {
        self.0.pointer()
    }

    /// # Safety
    /// The span must not be used once this has been dropped.
    pub unsafe fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and the job that used it has ended. This detaches System V memory too.
        _ = unsafe { rustix::mm::munmap(self.0.pointer(), self.0.len()) };
    }
}
