//! Files that Python has open.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};

use polyrail::Rights;

use crate::error::{Error, Result};

/// The file behind a descriptor that stays the caller's, and what it is open for.
pub fn borrow(descriptor: RawFd) -> Result<(ManuallyDrop<File>, Rights)> {
    // SAFETY: it only asks, and any number may be asked about.
    let access = match unsafe { libc::fcntl(descriptor, libc::F_GETFL) } {
        -1 => return Err(Error::invalid(format!("{descriptor} is not an open file descriptor"))),
        flags if flags & libc::O_ACCMODE == libc::O_RDONLY => Rights::Read,
        flags if flags & libc::O_ACCMODE == libc::O_WRONLY => Rights::Write,
        _ => Rights::ReadWrite,
    };
    // SAFETY: it is open, its owner keeps it so during the call that named it, and it is never closed here.
    Ok((ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) }), access))
}
