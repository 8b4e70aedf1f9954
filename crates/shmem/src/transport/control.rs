//! A PE's control page: shared memory through which near PEs send it messages and wake its flusher thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use polyrail::SharedMemory;

use super::ring::Ring;
use crate::memory::{Mapping, MemoryHandle};

/// A [`Header`], and then one [`Ring`] for each PE on the host.
pub struct ControlPage {
    mapping: Mapping,
    rings: usize,
}

#[repr(C, align(128))]
pub struct Header {
    /// How many times the flusher has been woken. It sleeps on this word.
    wakeups: AtomicU32,
    /// Non-zero once a PE is ending the job: its number plus one in the high half, and its status in the low.
    global_exit: AtomicU64,
    /// How many PEs have flushed their output because the page's PE is ending the job.
    pub outputs_flushed: AtomicU64,
}

/// One PE's ending of the whole job.
#[derive(Clone, Copy)]
pub struct GlobalExit {
    pub by: usize,
    pub status: i32,
}

impl ControlPage {
    fn len(rings: usize) -> usize {
        size_of::<Header>() + rings * size_of::<Ring>()
    }

    /// Makes this PE's page. Other PEs can map it while the descriptor is open.
    pub fn new(rings: usize) -> io::Result<(Self, OwnedFd)> {
        let file = SharedMemory::new_file("polyrail-control", Self::len(rings))?;
        let mapping = Mapping::of_file(file.as_fd(), Self::len(rings))?;
        Ok((Self { mapping, rings }, file))
    }

    /// Maps another PE's page.
    pub fn map(handle: MemoryHandle, rings: usize) -> io::Result<Self> {
        Ok(Self { mapping: handle.map(Self::len(rings))?, rings })
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the mapping begins with one, and any bytes are valid atomics.
        unsafe { &*self.mapping.pointer() }
    }

    /// The ring from the PE that has this rank on the host.
    #[inline]
    pub fn ring(&self, from: usize) -> &Ring {
        assert!(from < self.rings);
        // SAFETY: the rings follow the header, and any bytes are valid atomics.
        unsafe { &*self.mapping.pointer::<Header>().add(1).cast::<Ring>().add(from) }
    }
}

impl Header {
    pub fn wake_flusher(&self) {
        self.wakeups.fetch_add(1, SeqCst);
        // SAFETY: the word outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, self.wakeups.as_ptr(), libc::FUTEX_WAKE, 1) };
    }

    pub fn wakeups(&self) -> u32 {
        self.wakeups.load(SeqCst)
    }

    /// Sleeps until the count of wakeups is no longer `wakeups`, or for `timeout`, which must be less than a second.
    pub fn sleep(&self, wakeups: u32, timeout: Duration) {
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
        // SAFETY: the word and the timeout outlive the call.
        unsafe { libc::syscall(libc::SYS_futex, self.wakeups.as_ptr(), libc::FUTEX_WAIT, wakeups, &timeout) };
    }

    /// Tells the page's PE who is ending the job. The first to say so counts.
    pub fn set_global_exit(&self, exit: GlobalExit) {
        let word = (exit.by as u64 + 1) << 32 | u64::from(exit.status as u32);
        _ = self.global_exit.compare_exchange(0, word, SeqCst, SeqCst);
        self.wake_flusher();
    }

    pub fn global_exit(&self) -> Option<GlobalExit> {
        let word = self.global_exit.load(SeqCst);
        let by = (word >> 32).checked_sub(1)?;
        Some(GlobalExit { by: by as usize, status: word as i32 })
    }
}
