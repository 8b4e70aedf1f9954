//! The executable's global and static variables.
//!
//! To let near PEs map them, they are copied to shared memory, which is then mapped over them. A forked child must
//! not share them, so it gets a private copy, made just before the fork.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use polyrail::SharedMemory;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use rustix::mm::{MapFlags, MremapFlags, ProtFlags};

use super::executable::{self, page_size};
use super::{Address, MemoryHandle, Segment, Span};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

struct Part {
    segment: Segment,
    /// The shared memory that now holds it.
    file: Option<OwnedFd>,
}

static PARTS: OnceLock<Vec<Part>> = OnceLock::new();
/// Cleared in a forked child.
static ARE_SHARED: AtomicBool = AtomicBool::new(true);

thread_local! {
    /// The copies for the child of a fork that this thread is making.
    static COPIES: RefCell<Vec<io::Result<Span>>> = const { RefCell::new(Vec::new()) };
}

/// The segments, writable ones first, and how near PEs can map each.
///
/// The first call moves them to shared memory if `share`, unless another thread could write to them meanwhile.
pub fn segments(share: bool) -> Vec<(Segment, MemoryHandle)> {
    let parts = PARTS.get_or_init(|| {
        let share = share && std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
        let mut parts = Vec::new();
        for (segment, from_file) in executable::segments() {
            let mut file = None;
            if share && segment.writable {
                match move_to_shared_memory(segment.span, from_file) {
                    Ok(shared) => file = Some(shared),
                    Err(error) => log::info!("global variables stay private: {error}"),
                }
            }
            parts.push(Part { segment, file });
        }
        parts
    });
    let handle = |part: &Part| match &part.file {
        Some(file) => MemoryHandle::of_file(file.as_fd()),
        None => MemoryHandle::Private,
    };
    parts.iter().map(|part| (part.segment, handle(part))).collect()
}

/// The executable's file supplies the first `from_file` bytes of `span`, and the rest began as zeros.
fn move_to_shared_memory(span: Span, from_file: usize) -> io::Result<OwnedFd> {
    let file = SharedMemory::new_file("polyrail-globals", span.len())?;
    let page = page_size();
    // A signal handler's write between the copy and the mapping would be lost.
    polyrail::internal::without_signals(|| {
        // A large array that has never been touched stays a hole, and takes neither time nor memory.
        let mut entries = vec![0; span.len() / page * 8];
        let at = (span.start().0 / page * 8) as u64;
        let known = File::open("/proc/self/pagemap").and_then(|map| map.read_exact_at(&mut entries, at)).is_ok();
        let in_memory_or_swap = |index: usize| u64::from_ne_bytes(entries.as_chunks().0[index]) >> 62 != 0;
        for (offset, part) in span.chunks(page) {
            if offset < from_file || !known || in_memory_or_swap(offset / page) {
                read_or_write(libc::SYS_pwrite64, &file, part, offset)?;
            }
        }
        // SAFETY: the file holds the same bytes, and nothing else is running that could change them.
        unsafe {
            rustix::mm::mmap(span.pointer(), span.len(), READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, &file, 0)
        }?;
        Ok(file)
    })
}

/// Reads or writes without the C library, whose calls a sanitizer would check against the gaps between variables.
fn read_or_write(call: libc::c_long, file: &OwnedFd, bytes: Span, offset: usize) -> io::Result<()> {
    for (at, chunk) in bytes.chunks(1 << 30) {
        // SAFETY: the span is valid, and no reference covers it.
        let moved = unsafe { libc::syscall(call, file.as_raw_fd(), chunk.pointer::<u8>(), chunk.len(), offset + at) };
        if moved as usize != chunk.len() {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

fn shared_parts() -> impl Iterator<Item = (Span, &'static OwnedFd)> {
    let parts = PARTS.get().filter(|_| ARE_SHARED.load(Relaxed)).into_iter().flatten();
    parts.filter_map(|part| Some((part.segment.span, part.file.as_ref()?)))
}

fn private_copy((span, file): (Span, &OwnedFd)) -> io::Result<Span> {
    // SAFETY: the kernel picks a free range.
    let base = unsafe { rustix::mm::mmap_anonymous(null_mut(), span.len(), READ_WRITE, MapFlags::PRIVATE) }?;
    // SAFETY: the range stays mapped until the fork is over, and the span is not used after that.
    let copy = unsafe { Address::of(base).span(span.len()) };
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(copy),
            start => start?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        read_or_write(libc::SYS_pread64, file, copy.part(start as usize, (end - start) as usize), start as usize)?;
    }
}

pub fn before_fork() {
    if shared_parts().next().is_some() {
        COPIES.set(shared_parts().map(private_copy).collect());
    }
}

pub fn after_fork_in_parent() {
    for copy in COPIES.try_with(RefCell::take).into_iter().flatten().flatten() {
        // SAFETY: the copy is ours alone.
        _ = unsafe { rustix::mm::munmap(copy.pointer(), copy.len()) };
    }
}

pub fn after_fork_in_child() -> io::Result<()> {
    for ((span, _), copy) in shared_parts().zip(COPIES.try_with(RefCell::take).unwrap_or_default()) {
        let len = span.len();
        // SAFETY: the copy holds the variables as they were at the fork, and this process has one thread.
        unsafe { rustix::mm::mremap_fixed(copy?.pointer(), len, len, MremapFlags::MAYMOVE, span.pointer()) }?;
    }
    ARE_SHARED.store(false, Relaxed);
    Ok(())
}
