//! Small operations, which travel many to a notification.
//!
//! The engine applies notifications in order and exactly once, whatever rails fail. So small puts and atomics need no
//! round trip to be ordered, and a word is never seen half written.

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;

use crate::atomic::{Kind, Operation};
use crate::job::Job;
use crate::memory::{Place, Span};

/// A code and a length of 24 bits, a number of 32 bits, and one of 64. The body follows.
const HEADER: usize = 16;

const PUT: u8 = 0;
const LETTER: u8 = 1;
const ENDING: u8 = 2;
const FLUSHED: u8 = 3;
/// The code of an atomic is this plus its kind's.
const UPDATE: u8 = 16;

pub enum Record {
    Put(Place, Span),
    /// An atomic that fetches nothing, on a word of this many bytes.
    Update(Place, usize, Operation),
    Letter {
        from: usize,
        tag: u64,
        body: Span,
    },
    Ending {
        by: usize,
        status: i32,
    },
    Flushed,
}

impl Record {
    #[inline(always)]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let mut operand = [0u64];
        let (code, small, large, body) = match self {
            Self::Put(place, body) => (PUT, place.segment, place.offset as u64, body),
            Self::Update(place, width, operation) => {
                let body = Span::of_mut(&mut operand).part(0, width);
                body.store_word(operation.value);
                (UPDATE + operation.kind as u8, place.segment, place.offset as u64, body)
            }
            Self::Letter { from, tag, body } => (LETTER, from, tag, body),
            Self::Ending { by, status } => (ENDING, by, status as u64, Span::EMPTY),
            Self::Flushed => (FLUSHED, 0, 0, Span::EMPTY),
        };
        let header = u128::from(large) << 64 | (small as u128) << 32 | (body.len() as u128) << 8 | u128::from(code);
        bytes.extend_from_slice(&header.to_le_bytes());
        body.append_to(bytes);
    }
}

/// The engine's handler of notifications.
pub fn apply_all(mut bytes: &[u8]) {
    // A peer can be a moment ahead of us out of the last round of start-up.
    let job = loop {
        match Job::current() {
            Some(job) => break job,
            None => std::thread::yield_now(),
        }
    };
    while !bytes.is_empty() {
        fence(Release);
        bytes = apply_first(job, bytes)
            .unwrap_or_else(|| crate::life::fail(format_args!("a peer sent a malformed operation")));
    }
}

/// Returns the rest.
#[inline]
fn apply_first<'a>(job: &Job, bytes: &'a [u8]) -> Option<&'a [u8]> {
    let (header, rest) = bytes.split_first_chunk::<HEADER>()?;
    let header = u128::from_le_bytes(*header);
    let (code, small, large) = (header as u8, (header >> 32) as u32 as usize, (header >> 64) as u64);
    let (body, rest) = rest.split_at_checked(header as u32 as usize >> 8)?;
    let target = || job.space.check(Place { segment: small, offset: large as usize }, body.len(), true);
    match code {
        PUT => target()?.copy_from(Span::of(body)),
        LETTER => job.post.get(small)?.deliver(large, Span::of(body)),
        ENDING if small < job.pes => job.control.header().announce_end(small, large as i32),
        FLUSHED => _ = job.control.header().flushed.fetch_add(1, SeqCst),
        _ => {
            let narrow = || Some(u32::from_ne_bytes(body.try_into().ok()?).into());
            let value = body.try_into().ok().map(u64::from_ne_bytes).or_else(narrow)?;
            let word = target().filter(|word| word.start().0.is_multiple_of(word.len()))?;
            Operation::new(Kind::from_code(code.checked_sub(UPDATE)?)?, value).apply(word);
        }
    }
    Some(rest)
}
