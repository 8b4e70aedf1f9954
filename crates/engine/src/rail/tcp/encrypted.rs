//! One TCP connection under TLS. Records are opened in a buffer, so no byte reaches a region before it is verified.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use super::congestion;
use crate::base::socket::{Interest, Socket};
use crate::base::tls::{RECORD, Session};
use crate::memory::cpu_copy::copy;
use crate::memory::span::Span;
use crate::rail::seam::{SendMode, Stream};
use crate::rail::syscall::{count, hung_up, send_bytes};

pub(super) const NOTE: &str = "encrypted with TLS 1.3";

/// The bytes of one system call. More would leave the core's cache between the cipher and the kernel's copy.
const BATCH: usize = 16 * RECORD;

pub(crate) struct EncryptedConnection {
    socket: Socket,
    session: Session,
    outgoing: Vec<u8>,
    sent: usize,
    incoming: Vec<u8>,
    opened: usize,
}

impl EncryptedConnection {
    /// Takes over from a plain connection, which has already read the records in `arrived`.
    pub fn new(socket: &Socket, session: Session, arrived: Vec<u8>) -> Self {
        congestion::suit_path(socket);
        Self { socket: Arc::clone(socket), session, outgoing: Vec::new(), sent: 0, incoming: arrived, opened: 0 }
    }

    /// Opens records until one has bytes for us, and returns whether one has.
    fn open_next(&mut self, may_read: bool) -> io::Result<bool> {
        while self.session.verified()?.is_empty() {
            if self.opened == self.incoming.len() && !(may_read && self.read()?) {
                return Ok(false);
            }
            let (mut records, was_handshaking) = (&self.incoming[self.opened..], self.session.is_handshaking());
            let fed = self.session.feed(&mut records);
            self.opened = self.incoming.len() - records.len();
            if was_handshaking {
                // After a failure this is the alert that tells the peer why.
                let answered = self.session.seal(&[], &mut self.outgoing).and_then(|()| self.flush());
                fed.and(answered)?;
            } else {
                fed?;
            }
        }
        Ok(true)
    }

    fn read(&mut self) -> io::Result<bool> {
        self.incoming.clear();
        self.opened = 0;
        self.incoming.reserve_exact(BATCH);
        let room = Span::of_mut(self.incoming.spare_capacity_mut());
        // SAFETY: the kernel writes only to the buffer's own room.
        let result = unsafe { libc::recv(self.socket.as_raw_fd(), room.pointer().cast(), room.len, 0) };
        let read = if result == 0 { Err(hung_up()) } else { count(result) }?;
        // SAFETY: it has filled that much.
        unsafe { self.incoming.set_len(read) };
        Ok(read > 0)
    }
}

/// A page that cannot be used ends a call early, and fails the next, as it would in the kernel.
fn until_fault(moved: usize) -> io::Result<usize> {
    if moved == 0 { Err(io::Error::from_raw_os_error(libc::EFAULT)) } else { Ok(moved) }
}

impl Stream for EncryptedConnection {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn is_connected(&self) -> bool {
        true
    }

    unsafe fn send(&mut self, head: &[u8], spans: &[Span], _: SendMode) -> io::Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        let mut sources = std::iter::once(Span::of(head)).chain(spans.iter().copied());
        let (mut source, mut taken, mut has_faulted) = (sources.next(), 0, false);
        // The cipher cannot read a region itself, since that may change or be unmapped under it.
        let mut record = [MaybeUninit::<u8>::uninit(); RECORD];
        while source.is_some() && taken < BATCH && !has_faulted {
            let mut room = Span::of_mut(&mut record);
            while let Some(span) = source.as_mut().filter(|_| room.len > 0 && !has_faulted) {
                let part = span.split_front(room.len);
                // SAFETY: the caller vouches for the span, and the record has room for this part.
                has_faulted = unsafe { copy(room.address, part.address, part.len) }.is_err();
                room.split_front(if has_faulted { 0 } else { part.len });
                if span.len == 0 {
                    source = sources.next();
                }
            }
            // SAFETY: that much of it has just been filled.
            let bytes = unsafe { record[..RECORD - room.len].assume_init_ref() };
            self.session.seal(bytes, &mut self.outgoing)?;
            taken += bytes.len();
        }
        self.flush()?;
        if has_faulted { until_fault(taken) } else { Ok(taken) }
    }

    fn flush(&mut self) -> io::Result<bool> {
        while let unsent @ [_, ..] = &self.outgoing[self.sent..] {
            match send_bytes(&self.socket, unsent, 0)? {
                0 => return Ok(false),
                sent => self.sent += sent,
            }
        }
        self.outgoing.clear();
        self.sent = 0;
        Ok(true)
    }

    unsafe fn receive(&mut self, spans: &[Span], spare: Span) -> io::Result<usize> {
        let mut filled = 0;
        for mut room in spans.iter().copied().chain([spare]) {
            while room.len > 0 {
                // The socket's end is an error, which must not hide the bytes before it.
                if !self.open_next(filled == 0)? {
                    return Ok(filled);
                }
                let bytes = Span::of(self.session.verified()?);
                let part = room.split_front(bytes.len);
                // SAFETY: the caller vouches for the room, and the session keeps its bytes until they are consumed.
                if unsafe { copy(part.address, bytes.address, part.len) }.is_err() {
                    return until_fault(filled);
                }
                self.session.consume(part.len);
                filled += part.len;
            }
        }
        Ok(filled)
    }

    /// The socket says nothing of bytes that have left it, so those ask for room to write, which is there at once.
    fn prepare_to_sleep(&mut self, wanted: Interest) -> Interest {
        let has_bytes = self.opened < self.incoming.len() || !self.session.verified().is_ok_and(<[u8]>::is_empty);
        Interest { write: wanted.write || !self.outgoing.is_empty() || (wanted.read && has_bytes), ..wanted }
    }

    fn tidy(&mut self, idle: bool) {
        if idle {
            self.incoming.drain(..std::mem::take(&mut self.opened));
            self.incoming.shrink_to_fit();
            self.outgoing.shrink_to_fit();
        }
    }

    fn abort(&mut self) {
        _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    fn note(&self) -> String {
        NOTE.to_owned()
    }
}
