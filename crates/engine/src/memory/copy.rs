//! The only code that loads from or stores to bytes that a peer may be changing.
//!
//! A plain or volatile copy that races is undefined in Rust. These copies are opaque assembly, which behaves as
//! relaxed atomic accesses to single bytes would: the result may be torn, and nothing worse.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::with_exposed_provenance_mut;

/// A run of bytes, laid out as the kernel's `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Span {
    /// An address whose provenance has been exposed.
    pub address: usize,
    pub len: usize,
}

impl Span {
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), len: bytes.len() }
    }

    pub fn of_mut<T>(room: &mut [T]) -> Self {
        Self { address: room.as_mut_ptr().expose_provenance(), len: size_of_val(room) }
    }

    pub fn pointer(self) -> *mut u8 {
        with_exposed_provenance_mut(self.address)
    }

    /// Cuts off and returns the first `most` bytes, or all if there are fewer.
    pub fn split_front(&mut self, most: usize) -> Span {
        let front = Span { address: self.address, len: self.len.min(most) };
        (self.address, self.len) = (self.address + front.len, self.len - front.len);
        front
    }
}

/// Copies `len` bytes. The ranges may overlap.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes, and no reference may be in use over `to`.
#[inline]
pub(crate) unsafe fn copy(to: usize, from: usize, len: usize) {
    let memmove = libc::memmove as unsafe extern "C" fn(_, _, _) -> _;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller vouches for the ranges, and the call follows the C convention that the clobbers declare.
    unsafe {
        std::arch::asm!("call {}", in(reg) memmove, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("blr {}", in(reg) memmove, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: the caller vouches for the ranges, and the compiler cannot tell what function this is.
    unsafe {
        std::hint::black_box(memmove)(with_exposed_provenance_mut(to), std::ptr::with_exposed_provenance(from), len);
    }
}

/// Copies each span of `from` to its equally long partner in `to`, past the caches where the CPU can.
/// That spares reading the destination first, and suits only more bytes than would stay in a cache anyway.
///
/// # Safety
/// As for [`copy`], and the ranges must not overlap.
pub(crate) unsafe fn stream(to: &[Span], from: &[Span]) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx") {
        // SAFETY: the caller vouches for the spans, and the CPU has the instructions.
        return unsafe { x86::stream(to, from) };
    }
    // SAFETY: the caller vouches for the spans.
    to.iter().zip(from).for_each(|(to, from)| unsafe { copy(to.address, from.address, to.len) });
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;

    use super::{Span, copy};

    const LINE: usize = 64;
    /// How far ahead the source is fetched. This carries on into the next span, which no hardware would guess.
    const AHEAD: usize = 2048;

    #[target_feature(enable = "avx")]
    pub(super) unsafe fn stream(to: &[Span], from: &[Span]) {
        for (index, (mut to, mut source)) in to.iter().copied().zip(from.iter().copied()).enumerate() {
            let next = from.get(index + 1).unwrap_or(&source).address;
            let head = if to.len < AHEAD { to.len } else { to.address.wrapping_neg() % LINE };
            let whole = (to.len - head) / LINE * LINE;
            let mut part = |len| (to.split_front(len).address, source.split_front(len).address, len);
            let parts = [head, whole.saturating_sub(AHEAD), whole.min(AHEAD), (from[index].len - head) % LINE];
            let [head, early, late, tail] = parts.map(&mut part);
            // SAFETY: the four parts tile the span, and the middle two are whole, aligned lines.
            unsafe {
                copy(head.0, head.1, head.2);
                lines(early, early.1.wrapping_add(AHEAD));
                lines(late, next);
                copy(tail.0, tail.1, tail.2);
            }
        }
        // SAFETY: it only orders the stores above before any that announce them.
        unsafe { asm!("sfence", "vzeroupper", clobber_abi("C"), options(nostack)) };
    }

    #[target_feature(enable = "avx")]
    unsafe fn lines((to, from, len): (usize, usize, usize), fetch: usize) {
        if len == 0 {
            return;
        }
        // SAFETY: the caller gives whole lines with an aligned destination, and a prefetch cannot fault.
        unsafe {
            asm!(
                "2:",
                "prefetcht0 [{fetch} + {at}]",
                "vmovdqu {low}, [{from} + {at}]",
                "vmovdqu {high}, [{from} + {at} + 32]",
                "vmovntdq [{to} + {at}], {low}",
                "vmovntdq [{to} + {at} + 32], {high}",
                "add {at}, 64",
                "cmp {at}, {len}",
                "jb 2b",
                to = in(reg) to, from = in(reg) from, len = in(reg) len, fetch = in(reg) fetch, at = inout(reg) 0usize => _,
                low = out(ymm_reg) _, high = out(ymm_reg) _,
                options(nostack),
            );
        }
    }
}

/// Copies through a pipe, so that a page which is gone gives an error and not a signal.
///
/// # Safety
/// `to` must be writable, with no reference in use over it.
unsafe fn copy_in_kernel(to: Span, from: Span) -> io::Result<()> {
    let (read, write) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC | rustix::pipe::PipeFlags::NONBLOCK)?;
    let mut done = 0;
    while done < to.len {
        // SAFETY: the kernel checks `from`, and the caller vouches for `to`.
        let moved = unsafe {
            let taken = libc::write(write.as_raw_fd(), from.pointer().wrapping_add(done).cast(), to.len - done);
            if taken > 0 { libc::read(read.as_raw_fd(), to.pointer().add(done).cast(), taken as usize) } else { -1 }
        };
        done += usize::try_from(moved).map_err(|_| io::Error::last_os_error())?;
    }
    Ok(())
}

/// Fills `to` from the start of `from`, through the kernel if a load from that could raise a signal.
///
/// # Safety
/// As for [`copy`], except that a `fragile` source need not be readable.
#[inline]
pub(crate) unsafe fn copy_from(to: Span, from: Span, fragile: bool) -> io::Result<()> {
    // SAFETY: the caller vouches for both.
    unsafe {
        if fragile {
            return copy_in_kernel(to, from);
        }
        copy(to.address, from.address, to.len);
    }
    Ok(())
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
                unsafe { stream(&spans(to + offset), &spans(from + 5)) };
                let mut expected = vec![0u8; 20_000];
                for start in [0, 10_000] {
                    expected[start + offset..][..len].copy_from_slice(&source[start + 5..][..len]);
                }
                assert!(target == expected, "{len} bytes at offset {offset}");
            }
        }
    }
}
