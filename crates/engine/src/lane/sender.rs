//! A lane's outgoing buffer. Small things are gathered, and large payloads go straight from memory to the stream.

use std::io;

use crate::memory::cpu_copy::copy;
use crate::memory::guard::Fault;
use crate::memory::payload::Payload;
use crate::memory::span::Span;
use crate::rail::seam::{SendMode, Stream};

/// A payload this small is copied into the buffer, so that many can share a system call.
const GATHERED: usize = 4 << 10;
/// Spans this short cost more as vectors than as copies.
pub(super) const TINY_SPAN: usize = 256;
/// With this much unsent, no more is encoded until the stream has taken it.
const BACKLOG: usize = 64 << 10;
pub(super) fn is_fault(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

#[derive(Default)]
pub(super) struct Sender {
    /// Frames to append to.
    pub bytes: Vec<u8>,
    sent: usize,
    /// Bytes that the stream has taken, ever, and one for each step that moved none.
    pub moved: u64,
    /// The stream had no room when last asked.
    pub blocked: bool,
}

impl Sender {
    /// Whether another frame may be appended, after sending some if need be.
    #[inline]
    pub fn has_room(&mut self, stream: &mut dyn Stream) -> io::Result<bool> {
        Ok(self.bytes.len() < BACKLOG || self.flush(stream)?)
    }

    /// Returns whether everything has gone.
    #[inline]
    pub fn flush(&mut self, stream: &mut dyn Stream) -> io::Result<bool> {
        self.blocked = false;
        while !self.bytes.is_empty() && !self.blocked {
            // SAFETY: there are no spans.
            let taken = unsafe { stream.send(&self.bytes[self.sent..], &[], SendMode::Copied) }?;
            self.taken(taken);
        }
        self.blocked = self.blocked || !stream.flush()?;
        Ok(!self.blocked)
    }

    /// Notes what the stream took, and returns how much of that lay beyond our own bytes.
    fn taken(&mut self, taken: usize) -> usize {
        let ours = taken.min(self.bytes.len() - self.sent);
        self.sent += ours;
        self.moved += taken as u64;
        self.blocked = taken == 0;
        if self.sent == self.bytes.len() {
            self.bytes.clear();
            self.sent = 0;
        }
        taken - ours
    }

    /// Sends a payload behind the frames so far, until all of it has been taken, it has failed, or there is no room.
    pub fn send(&mut self, stream: &mut dyn Stream, payload: &mut Payload, mode: SendMode) -> io::Result<()> {
        if mode == SendMode::Exported {
            payload.advance(payload.left());
        } else if payload.total() <= GATHERED || payload.mean_span() < TINY_SPAN {
            self.gather(payload);
        }
        self.blocked = false;
        while payload.left() > 0 && !self.blocked {
            // SAFETY: `access` gives spans of registered memory that stays so during the call.
            let send = |spans: &[Span]| unsafe { stream.send(&self.bytes[self.sent..], spans, mode) };
            match payload.access(send) {
                None => break,
                Some(Err(error)) if is_fault(&error) => payload.fault(),
                Some(taken) => payload.advance(self.taken(taken?)),
            }
        }
        Ok(())
    }

    fn gather(&mut self, payload: &mut Payload) {
        let left = payload.left();
        self.bytes.reserve(left);
        let mut room = Span::of_mut(self.bytes.spare_capacity_mut());
        let fill = |spans: &[Span]| {
            // SAFETY: `access` gives spans of registered memory, and there is room for them all.
            spans
                .iter()
                .try_for_each(|span| unsafe { copy(room.split_front(span.len).address, span.address, span.len) })
        };
        match payload.access(fill) {
            Some(Ok(())) => {
                // SAFETY: that many bytes have just been written.
                unsafe { self.bytes.set_len(self.bytes.len() + left) };
                payload.advance(left);
            }
            Some(Err(Fault)) => payload.fault(),
            None => {}
        }
    }

    /// Sends zeros for the rest of a payload that has failed, as far as there is room.
    pub fn pad(&mut self, stream: &mut dyn Stream, payload: &mut Payload) -> io::Result<()> {
        while payload.left() > 0 && self.has_room(stream)? {
            let zeros = payload.left().min(BACKLOG);
            self.bytes.resize(self.bytes.len() + zeros, 0);
            payload.advance(zeros);
        }
        Ok(())
    }

    pub fn trim(&mut self) {
        self.bytes.shrink_to_fit();
    }
}
