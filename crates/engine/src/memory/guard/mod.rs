//! Touching registered memory that its owner may have unmapped or protected, without a system call and without dying.
//!
//! Each access is a call of a function that uses no stack, made with a mark in a register. When such a function
//! faults, the handler for `SIGSEGV` and `SIGBUS` finds the mark and makes the function return a failure.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod handler;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::io;

use super::mapping::page_size;
use super::span::Span;

#[cfg(target_arch = "aarch64")]
use self::aarch64 as cpu;
#[cfg(target_arch = "x86_64")]
use self::x86_64 as cpu;

pub(super) use cpu::call;
pub(crate) use handler::{install, is_ready};

/// An access met a page that is not mapped, or not for that use. Part of a copy may have been done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault;

impl From<Fault> for io::Error {
    /// What the kernel reports for the same.
    fn from(_: Fault) -> Self {
        Self::from_raw_os_error(libc::EFAULT)
    }
}

/// Atomically replaces a word of 4 or 8 bytes with what `change` makes of it, if anything. Returns its earlier value.
///
/// # Safety
/// The word must be aligned and registered, with no reference in use over it.
pub(super) unsafe fn update(address: usize, width: u8, change: impl Fn(u64) -> Option<u64>) -> Result<u64, Fault> {
    let (load, compare_swap) = match width {
        4 => (cpu::load_32 as *const (), cpu::compare_swap_32 as *const ()),
        _ => (cpu::load_64 as *const (), cpu::compare_swap_64 as *const ()),
    };
    // SAFETY: the function uses no stack, and the caller vouches for the word.
    let mut old = unsafe { call(load, [address, 0, 0, 0]) }?;
    while let Some(new) = change(old) {
        // SAFETY: as above.
        let found = unsafe { call(compare_swap, [address, old as usize, new as usize, 0]) }?;
        if found == old {
            break;
        }
        old = found;
    }
    Ok(old)
}

/// An aligned word in each page that the spans touch.
fn word_in_each_page(spans: &[Span]) -> impl Iterator<Item = usize> {
    let page = page_size();
    let touched = spans.iter().filter(|span| span.len > 0);
    touched.flat_map(move |span| {
        let pages = (span.address & !(page - 1)..span.address + span.len).step_by(page);
        pages.map(|start| start.max(span.address & !3))
    })
}

/// Whether every page can be read now. It is for memory that other code than ours is about to read.
///
/// # Safety
/// The spans must be registered host memory.
pub(crate) unsafe fn can_read(spans: &[Span]) -> bool {
    // SAFETY: the function uses no stack, and only loads from a page of the spans.
    word_in_each_page(spans).all(|word| unsafe { call(cpu::load_32 as *const (), [word, 0, 0, 0]) }.is_ok())
}

/// Whether every page can be written now.
///
/// # Safety
/// As for [`can_read`].
pub(crate) unsafe fn can_write(spans: &[Span]) -> bool {
    // SAFETY: the word is aligned and in a page of the spans, and no byte of it changes.
    word_in_each_page(spans).all(|word| unsafe { update(word, 4, Some) }.is_ok())
}
