//! The only code that loads from or stores to bytes that a peer may be changing.
//!
//! A plain or volatile copy that races is undefined in Rust. These copies are opaque assembly, which behaves as
//! relaxed atomic accesses to single bytes would: the result may be torn, and nothing worse. A page that
//! is unmapped or protected makes a copy fail.

use super::guard::{Fault, call};
use super::span::Span;

/// Copies `len` bytes. The ranges may overlap.
///
/// # Safety
/// Both ranges must be ours to use, such as registered memory, and no reference may be in use over `to`.
#[inline]
pub(crate) unsafe fn copy(to: usize, from: usize, len: usize) -> Result<(), Fault> {
    // SAFETY: the caller vouches for the ranges.
    unsafe { call(libc::memmove as *const (), [to, from, len, 0]) }.map(drop)
}

/// Copies each span of `from` to its equally long partner in `to`.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn copy_each(to: &[Span], from: &[Span]) -> Result<(), Fault> {
    // SAFETY: the caller vouches for the spans.
    to.iter().zip(from).try_for_each(|(to, from)| unsafe { copy(to.address, from.address, to.len) })
}

/// The same, past the caches where the CPU can.
/// That spares reading the destination first, and suits only more bytes than would stay in a cache anyway.
///
/// # Safety
/// As for [`copy`], and the ranges must not overlap.
pub(crate) unsafe fn copy_past_caches(to: &[Span], from: &[Span]) -> Result<(), Fault> {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx") {
        // SAFETY: the caller vouches for the spans, and the CPU has the instructions.
        return unsafe { x86::stream(to, from) };
    }
    // SAFETY: the caller vouches for the spans.
    unsafe { copy_each(to, from) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::{asm, naked_asm};

    use super::{Fault, Span, call, copy};

    const LINE: usize = 64;
    /// How far ahead the source is fetched. This carries on into the next span, which no hardware would guess.
    const AHEAD: usize = 2048;

    #[target_feature(enable = "avx")]
    pub(super) unsafe fn stream(to: &[Span], from: &[Span]) -> Result<(), Fault> {
        let copied = to.iter().zip(from).enumerate().try_for_each(|(index, (to, source))| {
            let next = from.get(index + 1).unwrap_or(source).address;
            // SAFETY: the caller vouches for the spans.
            unsafe { stream_one(*to, *source, next) }
        });
        // SAFETY: it only orders the stores above before any that announce them.
        unsafe { asm!("sfence", "vzeroupper", clobber_abi("C"), options(nostack)) };
        copied
    }

    unsafe fn stream_one(mut to: Span, mut from: Span, next: usize) -> Result<(), Fault> {
        let head = if to.len < AHEAD { to.len } else { to.address.wrapping_neg() % LINE };
        let whole = (to.len - head) / LINE * LINE;
        let parts = [head, whole.saturating_sub(AHEAD), whole.min(AHEAD), (to.len - head) % LINE];
        let [head, early, late, tail] =
            parts.map(|len| (to.split_front(len).address, from.split_front(len).address, len));
        // SAFETY: the four parts tile the span, and the middle two are whole, aligned lines.
        unsafe {
            copy(head.0, head.1, head.2)?;
            lines(early, early.1.wrapping_add(AHEAD))?;
            lines(late, next)?;
            copy(tail.0, tail.1, tail.2)
        }
    }

    unsafe fn lines((to, from, len): (usize, usize, usize), fetch: usize) -> Result<(), Fault> {
        if len > 0 {
            // SAFETY: the caller gives whole lines with an aligned destination, and a prefetch cannot fault.
            unsafe { call(store_lines as *const (), [to, from, len, fetch]) }?;
        }
        Ok(())
    }

    #[unsafe(naked)]
    unsafe extern "C" fn store_lines(to: usize, from: usize, len: usize, fetch: usize) {
        naked_asm!(
            "xor eax, eax",
            ".p2align 4",
            "2:",
            "prefetcht0 [rcx + rax]",
            "vmovdqu ymm0, [rsi + rax]",
            "vmovdqu ymm1, [rsi + rax + 32]",
            "vmovntdq [rdi + rax], ymm0",
            "vmovntdq [rdi + rax + 32], ymm1",
            "add rax, 64",
            "cmp rax, rdx",
            "jb 2b",
            "ret",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_its_spans_at_any_alignment() {
        let source: Vec<u8> = (0..20_000u32).map(|at| (at % 251 + 1) as u8).collect();
        for len in [0, 1, 63, 2047, 2048, 2049, 2111, 2112, 4096, 4159, 9001] {
            for offset in [0, 1, 31, 63, 64] {
                let mut target = vec![0u8; 20_000];
                let (to, from) = (Span::of_mut(&mut target).address, Span::of(&source).address);
                let spans = |base: usize| [Span { address: base, len }, Span { address: base + 10_000, len }];
                // SAFETY: every span lies within its vector.
                unsafe { copy_past_caches(&spans(to + offset), &spans(from + 5)) }.unwrap();
                let mut expected = vec![0u8; 20_000];
                for start in [0, 10_000] {
                    expected[start + offset..][..len].copy_from_slice(&source[start + 5..][..len]);
                }
                assert!(target == expected, "{len} bytes at offset {offset}");
            }
        }
    }
}
