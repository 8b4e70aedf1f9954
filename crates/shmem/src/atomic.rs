//! Atomics. Each runs on a CPU of the word's host, whoever asks for it, so that all of them exclude each other.

use std::sync::atomic::Ordering::SeqCst;

use polyrail::{Atomic, Word};

use crate::memory::Span;

/// In the order of `api/core.h`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Fetch,
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
}

impl Kind {
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        use Kind::*;
        [Fetch, Swap, CompareSwap, Add, And, Or, Xor].get(usize::from(code)).copied()
    }
}

/// On a word of four bytes, only the low halves count.
#[derive(Clone, Copy)]
pub struct Operation {
    pub kind: Kind,
    pub value: u64,
    pub expected: u64,
}

impl Operation {
    pub fn new(kind: Kind, value: u64) -> Self {
        Self { kind, value, expected: 0 }
    }

    /// Applies it to an aligned word, and returns the earlier value.
    #[inline(always)]
    pub fn apply(self, word: Span) -> u64 {
        macro_rules! on {
            ($word:expr, $value:expr, $expected:expr) => {
                match self.kind {
                    Kind::Fetch => $word.load(SeqCst),
                    Kind::Swap => $word.swap($value, SeqCst),
                    Kind::CompareSwap => {
                        $word.compare_exchange($expected, $value, SeqCst, SeqCst).unwrap_or_else(|it| it)
                    }
                    Kind::Add => $word.fetch_add($value, SeqCst),
                    Kind::And => $word.fetch_and($value, SeqCst),
                    Kind::Or => $word.fetch_or($value, SeqCst),
                    Kind::Xor => $word.fetch_xor($value, SeqCst),
                }
            };
        }
        if word.len() == 4 {
            on!(word.as_u32(), self.value as u32, self.expected as u32).into()
        } else {
            on!(word.as_u64(), self.value, self.expected)
        }
    }

    pub fn for_engine<W: Word>(self, narrow: fn(u64) -> W) -> Atomic<W> {
        let value = narrow(self.value);
        match self.kind {
            Kind::Fetch => Atomic::Fetch,
            Kind::Swap => Atomic::Swap(value),
            Kind::CompareSwap => Atomic::CompareSwap { expected: narrow(self.expected), new: value },
            Kind::Add => Atomic::Add(value),
            Kind::And => Atomic::And(value),
            Kind::Or => Atomic::Or(value),
            Kind::Xor => Atomic::Xor(value),
        }
    }
}
