//! A ring of tagged messages in shared memory, from one PE to another on its host.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::memory::{Address, Span};

/// The most that a message holds. Every size of element divides it.
pub const SLOT_BYTES: usize = 2048;
const SLOTS: usize = 16;

#[repr(C, align(128))]
pub struct Ring {
    slots: [Slot; SLOTS],
    /// How many messages the receiver has taken.
    taken: AtomicU32,
}

/// A short message shares a cache line with its number, so that one miss delivers it.
#[repr(C, align(64))]
pub struct Slot {
    /// How many messages the ring had carried once this one was in it.
    number: AtomicU32,
    len: AtomicU32,
    tag: AtomicU64,
    bytes: [AtomicU64; SLOT_BYTES / 8],
}

/// What the sender knows of the ring. It is private memory, so reading it costs no cache miss.
#[derive(Default)]
pub struct SendCursor {
    sent: AtomicU32,
    known_taken: AtomicU32,
}

/// The receiver's private copy of how many messages it has taken.
#[derive(Default)]
pub struct ReceiveCursor {
    taken: AtomicU32,
}

impl Slot {
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag.load(Acquire)
    }

    /// # Safety
    /// The span must not be used once the ring has been unmapped.
    #[inline]
    pub unsafe fn body(&self) -> Span {
        // SAFETY: the caller's promise is the same.
        unsafe { self.room() }.part(0, self.len.load(Acquire) as usize)
    }

    /// # Safety
    /// As for [`Slot::body`].
    #[inline]
    unsafe fn room(&self) -> Span {
        // SAFETY: the bytes are atomics, so a shared reference allows writing them.
        unsafe { Address::of(self.bytes.as_ptr()).span(SLOT_BYTES) }
    }
}

impl Ring {
    /// Adds a message, calling `pause` until there is room for it. Several threads may do so at once.
    #[inline]
    pub fn push(&self, cursor: &SendCursor, tag: u64, body: Span, mut pause: impl FnMut()) {
        let before = cursor.sent.fetch_add(1, Relaxed);
        let is_free = |taken: u32| (before.wrapping_sub(taken) as usize) < SLOTS;
        let mut taken = cursor.known_taken.load(Acquire);
        while !is_free(taken) {
            taken = self.taken.load(Acquire);
            if is_free(taken) {
                cursor.known_taken.store(taken, Release);
            } else {
                pause();
            }
        }
        let slot = &self.slots[before as usize % SLOTS];
        if body.len() > 0 {
            // SAFETY: the span is used only here, while the ring is borrowed.
            unsafe { slot.room() }.part(0, body.len()).copy_from(body);
        }
        slot.len.store(body.len() as u32, Release);
        slot.tag.store(tag, Release);
        slot.number.store(before.wrapping_add(1), Release);
    }

    /// The next message, if it has come. It stays until it is [released](Ring::release).
    #[inline]
    pub fn peek(&self, cursor: &ReceiveCursor) -> Option<&Slot> {
        let taken = cursor.taken.load(Relaxed);
        let slot = &self.slots[taken as usize % SLOTS];
        if slot.number.load(Acquire) == taken.wrapping_add(1) { Some(slot) } else { None }
    }

    /// Gives the next message's slot back to the sender. Only one thread may do so at a time.
    #[inline]
    pub fn release(&self, cursor: &ReceiveCursor) {
        let taken = cursor.taken.load(Relaxed).wrapping_add(1);
        cursor.taken.store(taken, Relaxed);
        self.taken.store(taken, Release);
    }
}
