//! Reading and writing files, by system calls that may block.

use std::io;
use std::os::fd::RawFd;

use super::span::Span;

const MOST_VECTORS: usize = libc::UIO_MAXIOV as usize;

/// Reads or writes each span at its offset, with one call for those that follow each other in the file.
///
/// # Safety
/// The file must be open. The spans must be readable to be written, and writable and free of references to be read.
pub(super) unsafe fn transfer(file: RawFd, writes: bool, parts: impl Iterator<Item = (usize, Span)>) -> io::Result<()> {
    let (mut run, mut start, mut end) = (Vec::new(), 0, 0);
    for (offset, span) in parts.filter(|(_, span)| span.len > 0) {
        if offset != end || run.len() == MOST_VECTORS {
            // SAFETY: the caller vouches for the file and the spans.
            unsafe { transfer_run(file, writes, start, &mut run) }?;
            run.clear();
            start = offset;
        }
        match run.last_mut() {
            Some(last) if last.address + last.len == span.address => last.len += span.len,
            _ => run.push(span),
        }
        end = offset + span.len;
    }
    // SAFETY: as above.
    unsafe { transfer_run(file, writes, start, &mut run) }
}

/// # Safety
/// As for [`transfer`].
unsafe fn transfer_run(file: RawFd, writes: bool, mut offset: usize, mut spans: &mut [Span]) -> io::Result<()> {
    while !spans.is_empty() {
        let (at, vectors, count) = (offset as libc::off_t, spans.as_ptr().cast(), spans.len() as libc::c_int);
        // SAFETY: the caller vouches for the file and the spans, which are laid out as vectors.
        let moved = unsafe {
            match (writes, &*spans) {
                (true, [span]) => libc::pwrite(file, span.pointer().cast(), span.len, at),
                (false, [span]) => libc::pread(file, span.pointer().cast(), span.len, at),
                (true, _) => libc::pwritev(file, vectors, count, at),
                (false, _) => libc::preadv(file, vectors, count, at),
            }
        };
        let mut moved = match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
            Ok(0) if writes => return Err(io::ErrorKind::StorageFull.into()),
            Ok(0) => {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, format!("the file has no byte {offset}")));
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            moved => moved?,
        };
        offset += moved;
        while moved > 0 {
            moved -= spans[0].split_front(moved).len;
            if spans[0].len == 0 {
                spans = &mut spans[1..];
            }
        }
    }
    Ok(())
}
