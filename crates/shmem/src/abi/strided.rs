//! Puts and gets of evenly spaced blocks.

use std::ffi::c_int;

use super::arguments::{ContextHandle, buffer};
use super::rma::{get, put};
use crate::call::CallSite;
use crate::memory::{Address, Place, Space, Span};
use crate::rma::Route;

/// Where evenly spaced blocks are, of which there is at least one.
#[derive(Clone, Copy)]
pub struct Blocks {
    /// Their extent is from the start of the lowest to the end of the highest.
    lowest: Address,
    extent_len: usize,
    /// The first block's offset in the extent. It is the highest if the stride is negative.
    first: usize,
    step: isize,
    block_len: usize,
}

impl Blocks {
    /// `stride` and `block` count elements.
    pub fn new(call: CallSite, first: Address, stride: isize, block: usize, count: usize) -> Self {
        let block_len = call.bytes(block);
        let checked = || {
            let step = stride.checked_mul(call.size as isize)?;
            let reach = step.unsigned_abs().checked_mul(count - 1)?;
            let below = if step < 0 { reach } else { 0 };
            let lowest = Address(first.0.checked_sub(below)?);
            Some(Self { lowest, extent_len: reach.checked_add(block_len)?, first: below, step, block_len })
        };
        checked()
            .unwrap_or_else(|| call.fail(format_args!("{count} strides of {stride} elements leave the address space")))
    }

    /// The extent of blocks in the program's own buffer.
    ///
    /// # Safety
    /// The program must have passed them as that.
    pub unsafe fn local_extent(self, call: CallSite) -> Span {
        // SAFETY: the blocks are parts of one array, so the gaps between them are too.
        unsafe { buffer(call, self.lowest, self.extent_len) }
    }

    /// The extent of blocks that must be symmetric.
    pub fn symmetric_extent(self, space: &Space, call: CallSite, writes: bool) -> Place {
        space.locate(call, self.lowest, self.extent_len, writes)
    }

    #[inline]
    fn offset(self, index: usize) -> usize {
        self.first.wrapping_add_signed(self.step * index as isize)
    }

    #[inline]
    pub fn span(self, extent: Span, index: usize) -> Span {
        extent.part(self.offset(index), self.block_len)
    }

    #[inline]
    pub fn place(self, extent: Place, index: usize) -> Place {
        extent.after(self.offset(index))
    }
}

fn has_no_gaps(dest_stride: isize, source_stride: isize, block: usize) -> bool {
    dest_stride == source_stride && usize::try_from(dest_stride) == Ok(block)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn polyrail_iput(
    call: CallSite,
    ctx: ContextHandle,
    dest: Address,
    source: Address,
    dest_stride: isize,
    source_stride: isize,
    block: usize,
    count: usize,
    pe: c_int,
) {
    if has_no_gaps(dest_stride, source_stride, block) {
        // SAFETY: the program's blocks make up one buffer of that many elements.
        return unsafe { put(call, ctx, dest, source, block.saturating_mul(count), pe) };
    }
    let (local, context, pe) = ctx.resolve(call, pe);
    if block == 0 || count == 0 {
        return;
    }
    let dest = Blocks::new(call, dest, dest_stride, block, count);
    let source = Blocks::new(call, source, source_stride, block, count);
    // SAFETY: the source is the program's.
    let ours = unsafe { source.local_extent(call) };
    let theirs = dest.symmetric_extent(&local.space, call, true);
    for index in 0..count {
        context.put(local, call, pe, dest.place(theirs, index), source.span(ours, index));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn polyrail_iget(
    call: CallSite,
    ctx: ContextHandle,
    dest: Address,
    source: Address,
    dest_stride: isize,
    source_stride: isize,
    block: usize,
    count: usize,
    pe: c_int,
) {
    if has_no_gaps(dest_stride, source_stride, block) {
        // SAFETY: the program's blocks make up one buffer of that many elements.
        return unsafe { get(call, ctx, dest, source, block.saturating_mul(count), pe) };
    }
    let (local, context, pe) = ctx.resolve(call, pe);
    if block == 0 || count == 0 {
        return;
    }
    let dest = Blocks::new(call, dest, dest_stride, block, count);
    let source = Blocks::new(call, source, source_stride, block, count);
    // SAFETY: the destination is the program's.
    let ours = unsafe { dest.local_extent(call) };
    let theirs = source.symmetric_extent(&local.space, call, false);
    if let Some(theirs) = local.space.view(theirs, source.extent_len, pe) {
        for index in 0..count {
            dest.span(ours, index).copy_from(source.span(theirs, index));
        }
    } else {
        context.run_blocking(local, call, pe, Route::Bulk, |queue| {
            for index in 0..count {
                queue.get(local, call, dest.span(ours, index), source.place(theirs, index));
            }
        });
    }
}
