//! Atomic operations on one word of a region.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::RegionId;

/// What an atomic does to its word. Each returns the earlier value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AtomicKind {
    Fetch = 0,
    Swap = 1,
    CompareSwap = 2,
    Add = 3,
    And = 4,
    Or = 5,
    Xor = 6,
}

/// One atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicOp {
    /// The region that holds the word.
    pub region: RegionId,
    /// Where in the region.
    pub offset: u64,
    /// The word's size in bytes: 4 or 8.
    pub width: u8,
    /// What to do.
    pub kind: AtomicKind,
    /// The value to store or combine.
    pub operand: u64,
    /// The value that a compare-swap expects.
    pub expected: u64,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Body {
    region: U64,
    offset: U64,
    operand: U64,
    expected: U64,
    kind: u8,
    width: u8,
}

impl AtomicOp {
    /// The value to store over `old`, if any. A 32-bit word keeps the low half.
    pub fn result(&self, old: u64) -> Option<u64> {
        match self.kind {
            AtomicKind::Fetch => None,
            AtomicKind::Swap => Some(self.operand),
            AtomicKind::CompareSwap => (old == self.expected).then_some(self.operand),
            AtomicKind::Add => Some(old.wrapping_add(self.operand)),
            AtomicKind::And => Some(old & self.operand),
            AtomicKind::Or => Some(old | self.operand),
            AtomicKind::Xor => Some(old ^ self.operand),
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let Self { region, offset, width, kind, operand, expected } = *self;
        let [region, offset, operand, expected] = [region, offset, operand, expected].map(U64::new);
        out.extend_from_slice(Body { region, offset, operand, expected, kind: kind as u8, width }.as_bytes());
    }

    /// `None` for an operation that this version does not know.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        use AtomicKind::*;
        let (body, _) = Body::ref_from_prefix(bytes).ok()?;
        let kind = *[Fetch, Swap, CompareSwap, Add, And, Or, Xor].get(usize::from(body.kind))?;
        matches!(body.width, 4 | 8).then(|| Self {
            region: body.region.get(),
            offset: body.offset.get(),
            width: body.width,
            kind,
            operand: body.operand.get(),
            expected: body.expected.get(),
        })
    }
}
