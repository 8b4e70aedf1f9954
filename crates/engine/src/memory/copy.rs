//! The only code that loads from or stores to bytes that a peer may be changing.
//!
//! A plain or volatile copy that races is undefined in Rust. These copies are opaque assembly, which behaves as
//! relaxed atomic accesses to single bytes would: the result may be torn, and nothing worse.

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
