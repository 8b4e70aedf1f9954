//! Files as regions. They are read and written by system calls, never mapped, so no state of a file raises a signal.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;

use super::backing::Backing;
use super::mapping::file_size_limit;
use super::medium::{DeviceId, Medium};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::Unshared;

/// A range of a file, and the descriptor of our own that keeps it open.
pub(crate) fn backing(file: &File, range: Range<u64>) -> Result<(Backing, Unshared<File>)> {
    let failed = |error: io::Error| Error::system("register the file", error);
    let flags = rustix::fs::fcntl_getfl(file).map_err(|error| failed(error.into()))?;
    let writable = flags.contains(OFlags::RDWR) || flags.contains(OFlags::WRONLY);
    let metadata = file.metadata().map_err(failed)?;
    let why_not = match metadata.file_type() {
        kind if kind.is_dir() => Some("it is a folder"),
        _ if rustix::fs::tell(file).is_err() => Some("it has no offsets, as a pipe or socket has none"),
        _ if range.start > range.end || i64::try_from(range.end).is_err() => Some("no file has such a range"),
        _ if writable && flags.contains(OFlags::APPEND) => Some("it is open for appending, which ignores offsets"),
        // A write past that limit raises SIGXFSZ.
        _ if writable && range.end > file_size_limit() => Some("the range passes the limit on file sizes (ulimit -f)"),
        _ => None,
    };
    if let Some(why) = why_not {
        return Err(Error::new(ErrorKind::Invalid, format!("cannot register bytes {range:?} of the file: {why}")));
    }
    let own = Unshared::new(file.try_clone().map_err(failed)?);
    let (base, len) = (range.start as usize, (range.end - range.start) as usize);
    // Direct writes and those to a block device may overlap.
    let has_one_writer = metadata.is_file() && !flags.contains(OFlags::DIRECT);
    let device = Some(DeviceId::File { file_system: metadata.dev(), inode: metadata.ino() });
    Ok((Backing { writable, device, has_one_writer, ..Backing::new(Medium::File(own.as_raw_fd()), base, len) }, own))
}
