//! Checking a range of one of our own regions, with errors in words.

use polyrail_proto::wire::Rights;

use super::registered::Memory;
use crate::base::error::{Error, ErrorKind, Result};

/// The address of a range of our own region.
#[inline]
pub(crate) fn check_local(memory: &Memory, offset: u64, len: u64, writes: bool) -> Result<u64> {
    if writes && !memory.backing.writable {
        return Err(Error::new(ErrorKind::Denied, format!("local region {} is read-only", memory.id)));
    }
    let address = memory.locate(offset, len, Rights::None);
    address
        .map(|address| address as u64)
        .map_err(|_| out_of_bounds("local", memory.id, memory.backing.len as u64, offset, len))
}

pub(crate) fn stale(memory: &Memory) -> Error {
    Error::new(ErrorKind::Stale, format!("local region {} is stale: it has been deregistered", memory.id))
}

#[cold]
pub(crate) fn out_of_bounds(side: &str, id: u64, size: u64, offset: u64, len: u64) -> Error {
    let message = format!("{len} bytes at offset {offset} reach past {side} region {id}, which has {size} bytes");
    Error::new(ErrorKind::OutOfBounds, message)
}

pub(crate) fn misaligned(offset: u64, width: usize, id: u64) -> Error {
    Error::new(
        ErrorKind::Invalid,
        format!("the word at offset {offset} of region {id} is not aligned to {width} bytes"),
    )
}
