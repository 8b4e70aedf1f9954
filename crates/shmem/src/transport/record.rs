//! The encoding of small far operations, which travel many to one of the engine's notifications.
//!
//! The engine delivers notifications in order and exactly once, whatever rails fail. So small puts and atomics need no
//! round trip to be ordered, and a word is never seen half written.

use super::GlobalExit;
use crate::memory::{AtomicKind, AtomicOp, Place, Span};

/// A code of 8 bits, the body's length in 24, a number of 32 bits, and one of 64. The body follows.
const HEADER: usize = 16;

const PUT: u8 = 0;
const MESSAGE: u8 = 1;
const GLOBAL_EXIT: u8 = 2;
const OUTPUT_FLUSHED: u8 = 3;
/// The code of an atomic is this plus its kind's.
const UPDATE: u8 = 16;

pub enum Record {
    Put {
        to: Place,
        body: Span,
    },
    /// An atomic that fetches nothing, on a word of `width` bytes.
    Update {
        word: Place,
        width: usize,
        operation: AtomicOp,
    },
    /// A collective's tagged message.
    Message {
        from: usize,
        tag: u64,
        body: Span,
    },
    GlobalExit(GlobalExit),
    /// The reply to [`Record::GlobalExit`].
    OutputFlushed,
}

impl Record {
    #[inline(always)]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let mut operand = [0u64];
        let (code, small, large, body) = match self {
            Self::Put { to, body } => (PUT, to.segment, to.offset as u64, body),
            Self::Update { word, width, operation } => {
                // SAFETY: `operand` is an integer, and lasts to the end of this function.
                let body = unsafe { Span::of_mut(&mut operand) }.part(0, width);
                body.store_word(operation.value);
                (UPDATE + operation.kind as u8, word.segment, word.offset as u64, body)
            }
            Self::Message { from, tag, body } => (MESSAGE, from, tag, body),
            Self::GlobalExit(exit) => (GLOBAL_EXIT, exit.by, exit.status as u64, Span::EMPTY),
            Self::OutputFlushed => (OUTPUT_FLUSHED, 0, 0, Span::EMPTY),
        };
        let header = u128::from(large) << 64 | (small as u128) << 32 | (body.len() as u128) << 8 | u128::from(code);
        bytes.extend_from_slice(&header.to_le_bytes());
        body.append_to(bytes);
    }

    /// Decodes the first record, unless it is malformed, and returns the rest of `bytes` too.
    ///
    /// # Safety
    /// The record's body lies in `bytes`. It must only be read, and only while they are borrowed.
    #[inline(always)]
    pub unsafe fn split_first(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = bytes.split_first_chunk::<HEADER>()?;
        let header = u128::from_le_bytes(*header);
        let code = header as u8;
        let len = header as u32 as usize >> 8;
        let small = (header >> 32) as u32 as usize;
        let large = (header >> 64) as u64;
        let (body_bytes, rest) = rest.split_at_checked(len)?;
        // SAFETY: the caller's promise is the same.
        let body = unsafe { Span::of(body_bytes) };
        let place = Place { segment: small, offset: large as usize };
        let record = match code {
            PUT => Self::Put { to: place, body },
            MESSAGE => Self::Message { from: small, tag: large, body },
            GLOBAL_EXIT => Self::GlobalExit(GlobalExit { by: small, status: large as i32 }),
            OUTPUT_FLUSHED => Self::OutputFlushed,
            _ => {
                let kind = AtomicKind::from_code(code.checked_sub(UPDATE)?)?;
                let value = match len {
                    4 => u32::from_ne_bytes(body_bytes.try_into().ok()?).into(),
                    _ => u64::from_ne_bytes(body_bytes.try_into().ok()?),
                };
                Self::Update { word: place, width: len, operation: AtomicOp::new(kind, value) }
            }
        };
        Some((record, rest))
    }
}
