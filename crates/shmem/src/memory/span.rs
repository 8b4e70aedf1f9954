//! Memory that the program or another PE may be using too, so that no reference may cover it.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use polyrail::Region;

/// A pointer from or for C. It may point anywhere, since nothing is read or written through it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub usize);

impl Address {
    pub const NULL: Self = Self(0);

    #[inline]
    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }

    /// # Safety
    /// The `len` bytes here must be as [`Span`] requires.
    #[inline]
    pub unsafe fn span(self, len: usize) -> Span {
        Span { address: self.0, len }
    }
}

/// A range of bytes, which safe code may read and write.
///
/// It has no lifetime, since most spans are the C program's and a non-blocking operation keeps them past its call. So
/// every constructor is unsafe, and its caller promises two things about the span and all copies and parts of it:
///
/// - the bytes stay valid for as long as it is used, which includes any operation that it was given to;
/// - it is written only if the bytes are writable and no Rust reference to plain data covers them.
#[derive(Clone, Copy)]
pub struct Span {
    address: usize,
    len: usize,
}

impl Span {
    pub const EMPTY: Self = Self { address: align_of::<u128>(), len: 0 };

    /// # Safety
    /// The span must only be read, and only while `values` could still be borrowed.
    pub unsafe fn of<T>(values: &[T]) -> Self {
        Self { address: values.as_ptr().expose_provenance(), len: size_of_val(values) }
    }

    /// # Safety
    /// Any bytes must be a valid `T`, and the span must not be used once `values` has been used in another way.
    pub unsafe fn of_mut<T>(values: &mut [T]) -> Self {
        Self { address: values.as_mut_ptr().expose_provenance(), len: size_of_val(values) }
    }

    /// Room for `len` bytes of any type, in the spare capacity of `buffer`.
    ///
    /// # Safety
    /// The span must not be used once `buffer` has been changed or dropped, nor read before it has been written.
    pub unsafe fn room_in(buffer: &mut Vec<u128>, len: usize) -> Self {
        buffer.reserve(len.div_ceil(size_of::<u128>()));
        // SAFETY: spare capacity may hold any bytes, and the caller promises the rest.
        unsafe { Self::of_mut(buffer.spare_capacity_mut()) }.part(0, len)
    }

    /// # Safety
    /// The region must be writable host memory, and must outlive the span's use.
    pub unsafe fn of_region(region: &Region) -> Self {
        Self { address: region.as_ptr().expose_provenance(), len: region.len() }
    }

    #[inline]
    pub fn start(self) -> Address {
        Address(self.address)
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn pointer<T>(self) -> *mut T {
        with_exposed_provenance_mut(self.address)
    }

    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { address: self.address + offset, len }
    }

    /// Its parts of at most `most` bytes, with their offsets. An empty span has one.
    pub fn chunks(self, most: usize) -> impl Iterator<Item = (usize, Self)> {
        (0..self.len.max(1)).step_by(most).map(move |at| (at, self.part(at, most.min(self.len - at))))
    }

    /// An aligned word is stored once and whole, which `memmove` does not promise: programs poll and reset such words.
    #[inline(always)]
    pub fn copy_from(self, source: Span) {
        assert!(self.len == source.len);
        // SAFETY: both spans are valid for their length, and each atomic is aligned.
        unsafe {
            match self.len {
                8 if self.address.is_multiple_of(8) => self.as_u64().store(source.unaligned(), Relaxed),
                4 if self.address.is_multiple_of(4) => self.as_u32().store(source.unaligned(), Relaxed),
                2 if self.address.is_multiple_of(2) => {
                    AtomicU16::from_ptr(self.pointer()).store(source.unaligned(), Relaxed);
                }
                1 => AtomicU8::from_ptr(self.pointer()).store(source.unaligned(), Relaxed),
                len => _ = libc::memmove(self.pointer(), source.pointer(), len),
            }
        }
    }

    /// # Safety
    /// It must be as long as a `T`, which must be an integer.
    #[inline(always)]
    unsafe fn unaligned<T>(self) -> T {
        // SAFETY: the caller vouches for the length.
        unsafe { self.pointer::<T>().read_unaligned() }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: spare capacity may hold any bytes, and the span is used only for this copy.
        let room = unsafe { Self::of_mut(bytes.spare_capacity_mut()) }.part(0, self.len);
        room.copy_from(self);
        // SAFETY: that many more bytes have just been written.
        unsafe { bytes.set_len(bytes.len() + self.len) };
    }

    pub fn zero(self) {
        // SAFETY: the span is valid.
        unsafe { libc::memset(self.pointer(), 0, self.len) };
    }

    /// Stores the low bytes of `value` in a span of four or eight.
    pub fn store_word(self, value: u64) {
        // SAFETY: each temporary is only read, and outlives the call that it is passed to.
        unsafe {
            if self.len == 4 {
                self.copy_from(Self::of(&[value as u32]));
            } else {
                self.copy_from(Self::of(&[value]));
            }
        }
    }

    /// Reads an aligned integer of two, four or eight bytes.
    #[inline]
    pub fn load_integer(self, is_signed: bool) -> i128 {
        let bits: u64 = match self.len {
            8 => self.as_u64().load(Acquire),
            4 => self.as_u32().load(Acquire).into(),
            // SAFETY: it is valid, and `word` checks its size and alignment.
            _ => unsafe { AtomicU16::from_ptr(self.word()) }.load(Acquire).into(),
        };
        let unused = 64 - 8 * self.len;
        if is_signed { ((bits << unused) as i64 >> unused).into() } else { bits.into() }
    }

    #[inline(always)]
    pub fn as_u32(&self) -> &AtomicU32 {
        // SAFETY: it is valid, and `word` checks its size and alignment.
        unsafe { AtomicU32::from_ptr(self.word()) }
    }

    #[inline(always)]
    pub fn as_u64(&self) -> &AtomicU64 {
        // SAFETY: it is valid, and `word` checks its size and alignment.
        unsafe { AtomicU64::from_ptr(self.word()) }
    }

    #[inline(always)]
    fn word<T>(self) -> *mut T {
        assert!(self.len == size_of::<T>() && self.address.is_multiple_of(size_of::<T>()));
        self.pointer()
    }
}
