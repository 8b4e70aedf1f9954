//! Atomic operations on words of a region.

use polyrail_proto::RegionId;
use polyrail_proto::wire::{AtomicKind, AtomicOp};

mod sealed {
    pub trait Sealed: Copy + Into<u64> {
        fn from_low_bits(value: u64) -> Self;
    }

    impl Sealed for u32 {
        fn from_low_bits(value: u64) -> Self {
            value as u32
        }
    }

    impl Sealed for u64 {
        fn from_low_bits(value: u64) -> Self {
            value
        }
    }
}

/// A word that atomics work on: `u32` or `u64`, in the owner's byte order and aligned to its size.
pub trait Word: sealed::Sealed {}

impl Word for u32 {}
impl Word for u64 {}

/// An atomic operation. It runs on the CPU of the region's owner, and returns the word's earlier value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Reads the word.
    Fetch,
    /// Stores a value.
    Swap(W),
    /// Stores `new` if the word equals `expected`.
    CompareSwap {
        /// The value to compare with.
        expected: W,
        /// The value to store.
        new: W,
    },
    /// Adds, wrapping around.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
}

impl<W: Word> Atomic<W> {
    pub(crate) fn at(self, region: RegionId, offset: u64) -> AtomicOp {
        let (kind, operand, expected) = match self {
            Self::Fetch => (AtomicKind::Fetch, 0, 0),
            Self::Swap(value) => (AtomicKind::Swap, value.into(), 0),
            Self::CompareSwap { expected, new } => (AtomicKind::CompareSwap, new.into(), expected.into()),
            Self::Add(value) => (AtomicKind::Add, value.into(), 0),
            Self::And(value) => (AtomicKind::And, value.into(), 0),
            Self::Or(value) => (AtomicKind::Or, value.into(), 0),
            Self::Xor(value) => (AtomicKind::Xor, value.into(), 0),
        };
        AtomicOp { region, offset, width: size_of::<W>() as u8, kind, operand, expected }
    }
}
