//! Copying what a peer has exported, on several cores.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::copy::parallel::in_parallel;
use crate::copy::pool::CopyPool;
use crate::memory::cpu_copy::{copy_each, copy_past_caches};
use crate::memory::span::Span;

/// What one core takes at a time: large enough to hide a system call, small enough to end together.
const CHUNK: usize = 128 << 10;
/// A slice of this many chunks would not stay in a core's cache.
const STREAMED_CHUNKS: usize = 16;

// A chunk has at most one span of each range, and a system call takes no more than this many.
const _: () = assert!(polyrail_proto::slice::MAX_SLICE_RANGES <= libc::UIO_MAXIOV as usize);

/// Reads a process's memory. The two lists must be equally long in bytes.
///
/// # Safety
/// `to` must be writable, with no reference in use over it.
pub(super) unsafe fn read_process(process: libc::pid_t, to: &[Span], from: &[Span]) -> io::Result<()> {
    // SAFETY: the caller vouches for `to`, and the kernel checks `from`.
    let read = unsafe {
        libc::process_vm_readv(process, to.as_ptr().cast(), to.len() as _, from.as_ptr().cast(), from.len() as _, 0)
    };
    match usize::try_from(read) {
        Ok(read) if read == to.iter().map(|span| span.len).sum::<usize>() => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// One slice's copies, cut into chunks.
#[derive(Default)]
pub(super) struct Pull {
    to: Vec<Span>,
    from: Vec<Span>,
    /// The index of each chunk's first span.
    chunks: Vec<usize>,
    room: usize,
}

impl Pull {
    pub fn clear(&mut self) {
        self.to.clear();
        self.from.clear();
        self.chunks.clear();
        self.room = 0;
    }

    pub fn push(&mut self, mut to: Span, mut from: usize) {
        while to.len > 0 {
            if self.room == 0 {
                self.chunks.push(self.to.len());
                self.room = CHUNK;
            }
            let part = to.split_front(self.room);
            self.to.push(part);
            self.from.push(Span { address: from, len: part.len });
            from = from.wrapping_add(part.len);
            self.room -= part.len;
        }
    }

    /// Copies from `process`, or without one from our own mappings of its memory. Returns whether all of it came.
    ///
    /// # Safety
    /// Every destination must be writable, with no reference in use over it, and every mapping readable.
    pub unsafe fn run(&self, process: Option<libc::pid_t>, pool: &Arc<CopyPool>) -> bool {
        let failed = AtomicBool::new(false);
        in_parallel(pool, self.chunks.len(), &|chunk| {
            let spans = self.chunks[chunk]..self.chunks.get(chunk + 1).copied().unwrap_or(self.to.len());
            let (to, from) = (&self.to[spans.clone()], &self.from[spans]);
            let came = match process {
                // SAFETY: the caller vouches for the destinations.
                Some(process) => unsafe { read_process(process, to, from) }.is_ok(),
                // SAFETY: and for the mappings.
                None if self.chunks.len() >= STREAMED_CHUNKS => unsafe { copy_past_caches(to, from) }.is_ok(),
                // SAFETY: as above.
                None => unsafe { copy_each(to, from) }.is_ok(),
            };
            if !came {
                failed.store(true, Relaxed);
            }
        });
        !failed.into_inner()
    }
}
