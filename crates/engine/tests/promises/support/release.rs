//! Taking pages away from under a region.

use polyrail::Region;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Release {
    Unmap,
    Protect,
    ReadOnly,
    /// With new pages that allow no access.
    Replace,
    /// With a mapping past the end of a file, which raises `SIGBUS`.
    Truncate,
}

impl Release {
    pub const ALL: [Release; 5] =
        [Release::Unmap, Release::Protect, Release::ReadOnly, Release::Replace, Release::Truncate];

    /// Releases `len` bytes from the first page at or after `offset`, and returns that page's offset.
    pub fn apply(self, region: &Region, offset: usize, len: usize) -> usize {
        let start = (region.as_ptr() as usize + offset).next_multiple_of(64 << 10);
        let offset = start - region.as_ptr() as usize;
        assert!(offset + len <= region.len());
        let at = start as *mut libc::c_void;
        // SAFETY: the pages are the region's, and no reference covers them.
        unsafe {
            match self {
                Release::Unmap => assert_eq!(libc::munmap(at, len), 0),
                Release::Protect => assert_eq!(libc::mprotect(at, len, libc::PROT_NONE), 0),
                Release::ReadOnly => assert_eq!(libc::mprotect(at, len, libc::PROT_READ), 0),
                Release::Replace => {
                    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
                    assert_eq!(libc::mmap(at, len, libc::PROT_NONE, flags, -1, 0), at);
                }
                Release::Truncate => {
                    let empty = libc::memfd_create(c"empty".as_ptr(), libc::MFD_CLOEXEC);
                    let access = libc::PROT_READ | libc::PROT_WRITE;
                    assert_eq!(libc::mmap(at, len, access, libc::MAP_SHARED | libc::MAP_FIXED, empty, 0), at);
                    libc::close(empty);
                }
            }
        }
        offset
    }
}
