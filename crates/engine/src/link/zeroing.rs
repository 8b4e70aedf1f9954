//! Zeroing what a failed read has left in its destination.

use std::collections::BTreeMap;

use polyrail_proto::RegionId;
use polyrail_proto::slice::Slice;

use crate::copy::devices::Ticket;
use crate::lane::context::Context;
use crate::memory::medium::{Medium, copy_between};
use crate::memory::registered::Memory;
use crate::memory::span::{Move, Span};

/// How much is copied from the one buffer of zeroes at a time.
const ZEROES: usize = 256 << 10;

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
        // SAFETY: the ranges were checked as a read's destination, and stay valid until that transfer ends.
        let work = move || unsafe { zero(&memory, spans) };
        match device {
            Some(device) => tickets.push(context.devices.post_store(device, work)),
            None => work(),
        }
    }
    tickets
}

/// # Safety
/// The spans must be the region's, and writable during the call.
unsafe fn zero(memory: &Memory, spans: Vec<Span>) {
    let zeroes = vec![0; ZEROES];
    let from = Span::of(&zeroes).address;
    let mut moves = Vec::new();
    for mut rest in spans {
        while rest.len > 0 {
            let part = rest.split_front(ZEROES);
            moves.push(Move { to: part.address, from, len: part.len });
        }
    }
    // SAFETY: the caller vouches for the destinations, and no part is longer than the zeroes.
    if let Err(error) = unsafe { copy_between(memory.backing.medium, Medium::Host, &moves) } {
        log::warn!("cannot zero what a failed read left in local region {}: {error}", memory.id);
    }
}
