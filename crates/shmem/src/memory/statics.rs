//! The executable's global and static variables.
//!
//! To let neighbours map them, they are copied to shared memory, which is then mapped over them. A forked child must
//! not share them, so it gets a private copy, made just before the fork.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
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

use super::{Address, Segment, Span, Ticket};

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

fn page_size() -> usize {
    // SAFETY: it only returns a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The segments, writable ones first, and how neighbours can map each.
///
/// The first call moves them to shared memory if `share`, unless another thread could write to them meanwhile.
pub fn segments(share: bool) -> impl Iterator<Item = (Segment, Ticket)> {
    let parts = PARTS.get_or_init(|| {
        let share = share && std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
        let part = |(segment, from_file): (Segment, usize)| {
            let moved = (share && segment.writable).then(|| move_to_shared_memory(segment.span, from_file));
            let note = |error: &io::Error| log::info!("global variables stay private: {error}");
            Part { segment, file: moved.and_then(|file| file.inspect_err(note).ok()) }
        };
        find().into_iter().map(part).collect()
    });
    parts
        .iter()
        .map(|part| (part.segment, part.file.as_ref().map_or(Ticket::Private, |it| Ticket::for_file(it.as_fd()))))
}

/// What tells two programs apart: the place and size of each part of the executable, to the byte.
/// A build id would also tell apart copies of one program that were compiled in different folders.
pub fn outline() -> Vec<u8> {
    let loaded = executable().1.iter().filter(|header| header.p_type == libc::PT_LOAD);
    loaded.flat_map(|header| [header.p_vaddr, header.p_filesz, header.p_memsz]).flat_map(u64::to_le_bytes).collect()
}

/// Where it is loaded, and its headers.
fn executable() -> (usize, &'static [libc::Elf64_Phdr]) {
    unsafe extern "C" fn take_first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: `out` is the variable below, and the loader describes the executable's headers.
        unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            *out.cast::<(usize, &[libc::Elf64_Phdr])>() = ((*info).dlpi_addr as usize, headers);
        }
        1
    }
    let mut executable: (usize, &[libc::Elf64_Phdr]) = (0, &[]);
    // SAFETY: the callback writes only to `executable`, and the headers stay mapped.
    unsafe { libc::dl_iterate_phdr(Some(take_first), (&raw mut executable).cast()) };
    executable
}

/// Each segment, with how many of its bytes the executable's file supplies.
fn find() -> Vec<(Segment, usize)> {
    let ((base, headers), page) = (executable(), page_size());
    let range = |it: &libc::Elf64_Phdr| (base + it.p_vaddr as usize, base + (it.p_vaddr + it.p_memsz) as usize);
    let relocated = headers.iter().find(|header| header.p_type == libc::PT_GNU_RELRO).map_or((0, 0), range);
    let mut found = Vec::new();
    for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_R != 0) {
        let (start, end) = range(header);
        let (file_end, start, end) =
            (start + header.p_filesz as usize, start / page * page, end.next_multiple_of(page));
        let constant_end = match header.p_flags & libc::PF_W {
            0 => end,
            _ if (start..end).contains(&relocated.0) => (relocated.1 / page * page).min(end),
            _ => start,
        };
        for (start, end, writable) in [(start, constant_end, false), (constant_end, end, true)] {
            let segment = Segment { span: Address(start).span(end - start), writable };
            found.extend((start < end).then_some((segment, file_end.saturating_sub(start))));
        }
    }
    found.sort_by_key(|(segment, _)| !segment.writable);
    found
}

fn move_to_shared_memory(span: Span, from_file: usize) -> io::Result<OwnedFd> {
    let (file, page) = (SharedMemory::new_file("polyrail-globals", span.len())?, page_size());
    // A signal handler's write between the copy and the mapping would be lost.
    polyrail::internal::without_signals(|| {
        // A large array that has never been touched stays a hole, and takes neither time nor memory.
        let mut entries = vec![0; span.len() / page * 8];
        let at = (span.start().0 / page * 8) as u64;
        let known = File::open("/proc/self/pagemap").and_then(|map| map.read_exact_at(&mut entries, at)).is_ok();
        let in_memory_or_swap = |index: usize| u64::from_ne_bytes(entries.as_chunks().0[index]) >> 62 != 0;
        for (offset, part) in span.pieces(page) {
            if offset < from_file || !known || in_memory_or_swap(offset / page) {
                transfer(libc::SYS_pwrite64, &file, part, offset)?;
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
fn transfer(call: libc::c_long, file: &OwnedFd, bytes: Span, offset: usize) -> io::Result<()> {
    for (at, piece) in bytes.pieces(1 << 30) {
        // SAFETY: the span is valid, and no reference covers it.
        let moved = unsafe { libc::syscall(call, file.as_raw_fd(), piece.pointer::<u8>(), piece.len(), offset + at) };
        if moved as usize != piece.len() {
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
    let (copy, mut end) = (Address(base.expose_provenance()).span(span.len()), 0);
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(copy),
            start => start?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        transfer(libc::SYS_pread64, file, copy.part(start as usize, (end - start) as usize), start as usize)?;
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
