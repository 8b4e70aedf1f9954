//! Bounds and rights.

use crate::wire::{Rights, Status};

/// Checks an access of `len` bytes at `offset` against a region's size and rights.
#[inline]
pub fn check_access(size: u64, rights: Rights, offset: u64, len: u64, wanted: Rights) -> Result<(), Status> {
    if !rights.allow(wanted) {
        Err(Status::Denied)
    } else if offset.checked_add(len).is_none_or(|end| end > size) {
        Err(Status::OutOfBounds)
    } else {
        Ok(())
    }
}
