//! Buffering on a channel: small things are gathered, and large payloads go straight between memory and the channel.

use std::io;

use polyrail_proto::slice::ALWAYS_COPIED;
use polyrail_proto::wire::{Header, Loan, Reply, Status, WireError};

use super::Payload;
use crate::memory::copy::{Span, copy};
use crate::memory::guard::Fault;
use crate::progress::Crew;
use crate::rail::{Carriage, Channel};

/// A payload this small is copied into the buffer, so that many can share a system call.
const GATHERED: usize = 4 << 10;
/// Spans this short cost more as vectors than as copies.
const TINY_SPAN: usize = 256;
/// With this much unsent, no more is encoded until the channel has taken it.
const BACKLOG: usize = 64 << 10;
const READ_AHEAD: usize = 32 << 10;
/// After a large payload comes another, most likely, and whatever of that is read ahead is copied twice.
const READ_AFTER_BULK: usize = 8 << 10;

fn is_fault(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

#[derive(Default)]
pub(super) struct Sender {
    /// Frames to append to.
    pub bytes: Vec<u8>,
    sent: usize,
    pub loans: Vec<Loan>,
    /// Bytes that the channel has taken, ever.
    pub moved: u64,
    /// The channel had no room when last asked.
    pub blocked: bool,
}

impl Sender {
    /// Chooses how a payload will travel, and leaves its loans in `loans`.
    pub fn carriage(&mut self, channel: &mut dyn Channel, payload: &mut Payload) -> Carriage {
        self.loans.clear();
        let is_large = payload.total() as u64 > ALWAYS_COPIED;
        if payload.is_in_host_memory() {
            return if is_large { channel.carriage(payload, &mut self.loans) } else { Carriage::Copied };
        }
        if is_large && channel.lend_from_gpu(payload, &mut self.loans) {
            return Carriage::Lent;
        }
        // The stage is used again for the next slice, so nothing may read it late.
        payload.stage_to_send();
        Carriage::Copied
    }

    /// Whether another frame may be appended, after sending some if need be.
    pub fn has_room(&mut self, channel: &mut dyn Channel) -> io::Result<bool> {
        Ok(self.bytes.len() < BACKLOG || self.flush(channel)?)
    }

    /// Returns whether everything has gone.
    pub fn flush(&mut self, channel: &mut dyn Channel) -> io::Result<bool> {
        self.blocked = false;
        while !self.bytes.is_empty() && !self.blocked {
            // SAFETY: there are no spans.
            let taken = unsafe { channel.send(&self.bytes[self.sent..], &[], Carriage::Copied) }?;
            self.taken(taken);
        }
        self.blocked = self.blocked || !channel.flush()?;
        Ok(!self.blocked)
    }

    /// Notes what the channel took, and returns how much of that lay beyond our own bytes.
    fn taken(&mut self, taken: usize) -> usize {
        let ours = taken.min(self.bytes.len() - self.sent);
        (self.sent, self.moved, self.blocked) = (self.sent + ours, self.moved + taken as u64, taken == 0);
        if self.sent == self.bytes.len() {
            self.bytes.clear();
            self.sent = 0;
        }
        taken - ours
    }

    /// Sends a payload behind the frames so far, until all of it has been taken, it has failed, or there is no room.
    pub fn send(&mut self, channel: &mut dyn Channel, payload: &mut Payload, carriage: Carriage) -> io::Result<()> {
        if carriage == Carriage::Lent {
            payload.advance(payload.left());
        } else if payload.total() <= GATHERED || payload.mean_span() < TINY_SPAN {
            self.gather(payload);
        }
        self.blocked = false;
        while payload.left() > 0 && !self.blocked {
            // SAFETY: `access` gives spans of registered memory that stays so during the call.
            let send = |spans: &[Span]| unsafe { channel.send(&self.bytes[self.sent..], spans, carriage) };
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
    pub fn pad(&mut self, channel: &mut dyn Channel, payload: &mut Payload) -> io::Result<()> {
        while payload.left() > 0 && self.has_room(channel)? {
            let zeros = payload.left().min(BACKLOG);
            self.bytes.resize(self.bytes.len() + zeros, 0);
            payload.advance(zeros);
        }
        Ok(())
    }

    pub fn trim(&mut self) {
        self.bytes.shrink_to_fit();
        self.loans = Vec::new();
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    bytes: Vec<u8>,
    read: usize,
    /// Bytes received or pulled, ever.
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
    pub fn fill(&mut self, channel: &mut dyn Channel) -> io::Result<bool> {
        let wanted = if self.after_bulk { READ_AFTER_BULK } else { READ_AHEAD };
        // SAFETY: there are no spans.
        let received = unsafe { self.receive_into(channel, &[], 0, wanted) }?;
        Ok(received > 0)
    }

    /// The same, while replies are being held back.
    pub fn fill_unhurried(&mut self, channel: &mut dyn Channel) -> io::Result<bool> {
        // SAFETY: `spare` is our buffer's own room, and the channel says how much of it has been filled.
        let received = unsafe { self.extend(0, READ_AHEAD, |spare| channel.receive_unhurried(spare)) }?;
        Ok(received > 0)
    }

    /// Receives into `spans`, which are `len` bytes long, and then up to `ahead` bytes into the buffer.
    ///
    /// # Safety
    /// The spans must be writable, with no reference in use over them.
    unsafe fn receive_into(
        &mut self,
        channel: &mut dyn Channel,
        spans: &[Span],
        len: usize,
        ahead: usize,
    ) -> io::Result<usize> {
        // SAFETY: the caller vouches for the spans, and the channel fills them before the buffer.
        unsafe { self.extend(len, ahead, |spare| channel.receive(spans, spare)) }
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
    pub fn receive(&mut self, channel: &mut dyn Channel, payload: &mut Payload) -> io::Result<bool> {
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
            let receive = |spans: &[Span]| unsafe { self.receive_into(channel, spans, left, READ_AFTER_BULK) };
            match direct.then(|| payload.access(receive)).flatten() {
                None if self.fill(channel)? => {}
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

pub(super) fn check_loans(loans: &[Loan], payload: &Payload) -> io::Result<()> {
    if payload.failure.is_none() && loans.len() != payload.span_count() {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's loans do not match the slice"));
    }
    Ok(())
}

/// Fills a payload from what the peer lent, and ends it.
pub(super) fn pull(channel: &mut dyn Channel, loans: &[Loan], payload: &mut Payload, crew: &Crew) -> io::Result<Reply> {
    check_loans(loans, payload)?;
    if payload.fill_from_gpu(|gpu, spans| channel.locate_for_gpu(gpu, loans, spans)) {
        return Ok(payload.finish());
    }
    payload.stage_to_receive();
    // SAFETY: `access` gives spans of writable, registered memory that stays so during the call.
    if payload.access(|spans| unsafe { channel.pull(loans, spans, crew) }).transpose()? == Some(false) {
        payload.failure = Some(Reply { touched: true, ..Reply::refusal(Status::Interrupted, 0) });
    }
    Ok(payload.finish())
}

/// A channel and its buffers.
pub(super) struct Stream {
    pub channel: Box<dyn Channel>,
    pub tx: Sender,
    pub rx: Receiver,
}

impl Stream {
    pub fn new(channel: Box<dyn Channel>) -> Self {
        Self { channel, tx: Sender::default(), rx: Receiver::default() }
    }

    pub fn flush(&mut self) -> io::Result<bool> {
        self.tx.flush(&mut *self.channel)
    }

    pub fn fill(&mut self) -> io::Result<bool> {
        self.rx.fill(&mut *self.channel)
    }

    pub fn moved(&self) -> u64 {
        self.tx.moved + self.rx.moved
    }
}
