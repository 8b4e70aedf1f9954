//! Zeroing what a failed read has left in its destination.

use std::collections::BTreeMap;
use std::io;

use polyrail_proto::RegionId;
use polyrail_proto::slice::Slice;

use crate::copy::devices::Ticket;
use crate::lane::context::Context;
use crate::memory::medium::{Medium, copy_between};
use crate::memory::span::{Move, Span};

/// How much is copied from the one buffer of zeroes at a time.
const ZEROES: usize = 256 << 10;
const PAGE: usize = 4096;

/// Aligned, as a file that was opened for direct I/O needs.
#[repr(align(4096))]
struct Zeroed([u8; ZEROES]);
static ZEROED: Zeroed = Zeroed([0; ZEROES]);

/// Zeroes the local ends of slices: at once in host memory, and elsewhere by the time that the tickets are quiet.
///
/// # Safety
/// They must be the slices of a read, which must not end before then.
pub(super) unsafe fn zero_destinations(context: &Context, slices: &[Slice]) -> Vec<Ticket> {
    let mut by_region: BTreeMap<RegionId, Vec<Span>> = BTreeMap::new();
    for range in slices.iter().flat_map(Slice::ranges) {
        by_region
            .entry(range.local_region)
            .or_default()
            .push(Span { address: range.local as usize, len: range.len as usize });
    }
    let mut tickets = Vec::new();
    for (region, spans) in by_region {
        let Ok(memory) = context.table.get(region) else { continue };
        let device = memory.backing.device;
        let work = move || {
            // SAFETY: the ranges were checked as a read's destination, and stay valid until that transfer ends.
            if let Err(error) = unsafe { zero_spans(memory.backing.medium, spans) } {
                log::warn!("cannot zero all that a failed read left in local region {}: {error}", memory.id);
            }
        };
        match device {
            Some(device) => tickets.push(context.devices.post_store(device, work)),
            None => work(),
        }
    }
    tickets
}

/// # Safety
/// The spans must be valid in that medium during the call, with no reference in use over them.
unsafe fn zero_spans(medium: Medium, spans: Vec<Span>) -> io::Result<()> {
    let from = Span::of(&ZEROED.0).address;
    let cut = |mut rest: Span, most: usize| {
        std::iter::from_fn(move || {
            let part = rest.split_front(most);
            (part.len > 0).then_some(Move { to: part.address, from, len: part.len })
        })
    };
    // SAFETY: the caller vouches for the destinations, and no part is longer than the zeroes.
    let copy = |moves: &[Move]| unsafe { copy_between(medium, Medium::Host, moves) };
    let moves: Vec<_> = spans.iter().flat_map(|span| cut(*span, ZEROES)).collect();
    let Err(error) = copy(&moves) else { return Ok(()) };
    // A copy ends at its first failure, and the read may have reached the pages after that one.
    for mut rest in spans {
        let first = rest.split_front(PAGE - rest.address % PAGE);
        for page in cut(first, PAGE).chain(cut(rest, PAGE)) {
            _ = copy(&[page]);
        }
    }
    Err(error)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MprotectFlags, mprotect};

    use super::*;
    use crate::memory::guard;
    use crate::memory::mapping::{Mapping, page_size};

    #[test]
    fn zeroing_goes_on_behind_a_page_that_cannot_be_written() {
        guard::install();
        let page = page_size();
        let mapping = Mapping::anonymous(3 * page).unwrap();
        let base = mapping.base() as *mut u8;
        // SAFETY: the mapping is this test's own, and only the pages that are not protected are read.
        unsafe {
            base.write_bytes(7, 3 * page);
            mprotect(base.add(page).cast(), page, MprotectFlags::READ).unwrap();
            let whole = Span { address: mapping.base() + 1, len: 3 * page - 1 };
            assert!(zero_spans(Medium::Host, vec![whole]).is_err());
            assert_eq!([0, 1, page - 1, 2 * page, 3 * page - 1].map(|at| *base.add(at)), [7, 0, 0, 0, 0]);
        }
    }
}
