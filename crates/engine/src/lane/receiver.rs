//! A lane's incoming buffer. Frames are read ahead, and large payloads go straight from the stream to memory.

use std::io;

use polyrail_proto::wire::{Header, WireError};

use super::sender::{TINY_SPAN, is_fault};
use crate::memory::cpu_copy::copy;
use crate::memory::guard::Fault;
use crate::memory::payload::Payload;
use crate::memory::span::Span;
use crate::rail::seam::Stream;

const READ_AHEAD: usize = 32 << 10;
/// After a large payload comes another, most likely, and whatever of that is read ahead is copied twice.
const READ_AFTER_BULK: usize = 8 << 10;

#[derive(Default)]
pub(super) struct Receiver {
    bytes: Vec<u8>,
    read: usize,
    /// Bytes received or pulled, ever, and one for each step that moved none.
    pub moved: u64,
    after_bulk: bool,
}

impl Receiver {
    pub fn buffered(&self) -> &[u8] {
        &self.bytes[self.read..]
    }

    pub fn consume(&mut self, bytes: usize) {
        self.read += bytes;
        if self.read == self.bytes.len() {
            self.bytes.clear();
            self.read = 0;
        }
    }

    /// The next frame's header and body, if all of both are here.
    pub fn frame(&self) -> Result<Option<(Header, &[u8])>, WireError> {
        let header = Header::peek(self.buffered())?;
        Ok(header.and_then(|header| Some((header, self.buffered().get(Header::SIZE..header.buffered())?))))
    }

    /// Reads ahead into the buffer. Returns whether anything came.
    pub fn fill(&mut self, stream: &mut dyn Stream) -> io::Result<bool> {
        let wanted = if self.after_bulk { READ_AFTER_BULK } else { READ_AHEAD };
        // SAFETY: there are no spans.
        let received = unsafe { self.receive_into(stream, &[], 0, wanted) }?;
        Ok(received > 0)
    }

    /// The same, while replies are being delayed.
    pub fn fill_delaying_ack(&mut self, stream: &mut dyn Stream) -> io::Result<bool> {
        // SAFETY: `spare` is our buffer's own room, and the stream says how much of it has been filled.
        let received = unsafe { self.extend(0, READ_AHEAD, |spare| stream.receive_delaying_ack(spare)) }?;
        Ok(received > 0)
    }

    /// Receives into `spans`, which are `len` bytes long, and then up to `ahead` bytes into the buffer.
    ///
    /// # Safety
    /// The spans must be writable, with no reference in use over them.
    unsafe fn receive_into(
        &mut self,
        stream: &mut dyn Stream,
        spans: &[Span],
        len: usize,
        ahead: usize,
    ) -> io::Result<usize> {
        // SAFETY: the caller vouches for the spans, and the stream fills them before the buffer.
        unsafe { self.extend(len, ahead, |spare| stream.receive(spans, spare)) }
    }

    /// Lets `receive` add up to `ahead` bytes to the buffer.
    ///
    /// # Safety
    /// It must return how many it has stored there, plus `len` if there are any.
    unsafe fn extend(
        &mut self,
        len: usize,
        ahead: usize,
        receive: impl FnOnce(Span) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.bytes.drain(..std::mem::take(&mut self.read));
        self.bytes.reserve(ahead);
        let received = receive(Span::of_mut(&mut self.bytes.spare_capacity_mut()[..ahead]))?;
        // SAFETY: the caller vouches that these have been filled.
        unsafe { self.bytes.set_len(self.bytes.len() + received.saturating_sub(len)) };
        self.moved += received as u64;
        Ok(received)
    }

    /// Stores a payload as far as it has come, or discards it if it has failed. Returns whether it is complete.
    pub fn receive(&mut self, stream: &mut dyn Stream, payload: &mut Payload) -> io::Result<bool> {
        payload.stage_to_receive();
        self.after_bulk = payload.total() > READ_AHEAD && payload.mean_span() >= TINY_SPAN;
        loop {
            self.scatter(payload);
            let left = payload.left();
            if left == 0 {
                return Ok(true);
            }
            let direct = payload.mean_span() >= TINY_SPAN;
            // SAFETY: `access` gives spans of writable, registered memory that stays so during the call.
            let receive = |spans: &[Span]| unsafe { self.receive_into(stream, spans, left, READ_AFTER_BULK) };
            match direct.then(|| payload.access(receive)).flatten() {
                None if self.fill(stream)? => {}
                None | Some(Ok(0)) => return Ok(false),
                Some(Err(error)) if is_fault(&error) => payload.fault(),
                Some(received) => payload.advance(received?.min(left)),
            }
        }
    }

    /// Moves buffered bytes to where they belong.
    fn scatter(&mut self, payload: &mut Payload) {
        let bytes = self.buffered().len().min(payload.left());
        if bytes == 0 {
            return;
        }
        let mut from = Span::of(&self.buffered()[..bytes]);
        let stored = payload.access(|spans| {
            for span in spans {
                let part = from.split_front(span.len);
                // SAFETY: `access` gives writable spans, and `part` lies in our buffer.
                unsafe { copy(span.address, part.address, part.len) }?;
                if from.len == 0 {
                    break;
                }
            }
            Ok(())
        });
        if stored == Some(Err(Fault)) {
            payload.fault();
        }
        payload.advance(bytes);
        self.consume(bytes);
    }

    pub fn trim(&mut self) {
        self.bytes.shrink_to_fit();
    }
}
