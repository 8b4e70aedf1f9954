//! Atomics. Each runs on a CPU of the word's host, whoever asks for it, so that all of them exclude each other.

use std::sync::atomic::Ordering::SeqCst;

use polyrail::{Atomic, Word};

use super::Span;

/// In the order of `api/core.h`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtomicKind {
    Fetch,
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
}

impl AtomicKind {
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        use AtomicKind::*;
        [Fetch, Swap, CompareSwap, Add, And, Or, Xor].get(usize::from(code)).copied()
    }
}

/// On a word of four bytes, only the low halves count.
#[derive(Clone, Copy)]
pub struct AtomicOp {
    pub kind: AtomicKind,
    pub value: u64,
    pub expected: u64,
}

impl AtomicOp {
    pub fn new(kind: AtomicKind, value: u64) -> Self {
        Self { kind, value, expected: 0 }
    }

    /// Applies it to an aligned word, and returns the earlier value.
    #[inline(always)]
    pub fn apply(self, word: Span) -> u64 {
        macro_rules! on {
            ($word:expr, $value:expr, $expected:expr) => {
                match self.kind {
                    AtomicKind::Fetch => $word.load(SeqCst),
                    AtomicKind::Swap => $word.swap($value, SeqCst),
                    AtomicKind::CompareSwap => {
                        $word.compare_exchange($expected, $value, SeqCst, SeqCst).unwrap_or_else(|found| found)
                    }
                    AtomicKind::Add => $word.fetch_add($value, SeqCst),
                    AtomicKind::And => $word.fetch_and($value, SeqCst),
                    AtomicKind::Or => $word.fetch_or($value, SeqCst),
                    AtomicKind::Xor => $word.fetch_xor($value, SeqCst),
                }
            };
        }
        if word.len() == 4 {
            on!(word.as_u32(), self.value as u32, self.expected as u32).into()
        } else {
            on!(word.as_u64(), self.value, self.expected)
        }
    }

    /// `narrow` cuts a value down to the width of the word.
    pub fn for_engine<W: Word>(self, narrow: fn(u64) -> W) -> Atomic<W> {
        let value = narrow(self.value);
        match self.kind {
            AtomicKind::Fetch => Atomic::Fetch,
            AtomicKind::Swap => Atomic::Swap(value),
            AtomicKind::CompareSwap => Atomic::CompareSwap { expected: narrow(self.expected), new: value },
            AtomicKind::Add => Atomic::Add(value),
            AtomicKind::And => Atomic::And(value),
            AtomicKind::Or => Atomic::Or(value),
            AtomicKind::Xor => Atomic::Xor(value),
        }
    }
}
