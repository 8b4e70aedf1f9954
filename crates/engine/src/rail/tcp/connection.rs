//! One TCP connection.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use polyrail_proto::slice::MAX_SLICE_RANGES;
use socket2::TcpKeepalive;

use super::congestion;
use super::splice::{Pipe, Pipes};
use crate::base::socket::{Socket, share};
use crate::memory::mapping::page_size;
use crate::memory::payload::Payload;
use crate::memory::span::Span;
use crate::rail::seam::{SendMode, Stream};
use crate::rail::syscall::{count, hung_up, send_bytes};

/// The most that stays unacknowledged, in reads and in bytes. A sender's first congestion window is ten packets.
const MOST_PEEKS: u8 = 8;
const MOST_PEEKED: usize = 1 << 10;

pub(super) struct TcpConnection {
    socket: Socket,
    pipes: Arc<Pipes>,
    /// Held only while it has pages that the socket has yet to take.
    pipe: Option<Pipe>,
    vectors: Vec<Span>,
    /// Bytes that have been delivered but are still in the socket, and the reads that found them.
    peeked: usize,
    peeks: u8,
    has_sent: bool,
}

impl TcpConnection {
    pub fn new(socket: socket2::Socket, pipes: Arc<Pipes>) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        // Frees the lanes of a peer whose machine vanished. Live lanes are judged far sooner, by their initiator.
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
        socket.set_tcp_keepalive(&keepalive.with_retries(6))?;
        Ok(Self { socket: share(socket), pipes, pipe: None, vectors: Vec::new(), peeked: 0, peeks: 0, has_sent: false })
    }

    /// A message header for as many of the spans as one call takes.
    fn gather(&mut self, first: &[Span], then: &[Span]) -> libc::msghdr {
        self.vectors.clear();
        self.vectors.extend(first.iter().chain(then).take(MAX_SLICE_RANGES));
        // SAFETY: a zeroed header is valid: no name, vectors or control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.vectors.as_mut_ptr().cast();
        message.msg_iovlen = self.vectors.len() as _;
        message
    }

    /// `None` if this has to be copied after all.
    fn splice(&mut self, spans: &[Span]) -> io::Result<Option<usize>> {
        let Some(mut pipe) = self.pipes.take() else { return Ok(None) };
        let taken = pipe.fill(&spans[..spans.len().min(MAX_SLICE_RANGES)]).ok();
        self.pipe = Some(pipe);
        self.flush().map(|_| taken)
    }
}

impl Stream for TcpConnection {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn is_connected(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    fn prefers_zero_copy(&self, payload: &Payload) -> bool {
        // Splicing pins each range's pages and gives each a slot of the pipe, which a range under a page does not repay.
        payload.mean_span() >= page_size()
    }

    unsafe fn send(&mut self, head: &[u8], spans: &[Span], mode: SendMode) -> io::Result<usize> {
        if !self.flush()? {
            return Ok(0);
        }
        // Nothing is sent before the connection is made.
        if !std::mem::replace(&mut self.has_sent, true) {
            congestion::suit_path(&self.socket);
        }
        if spans.is_empty() {
            return send_bytes(&self.socket, head, 0);
        }
        if mode == SendMode::ZeroCopy {
            if !head.is_empty() {
                return send_bytes(&self.socket, head, libc::MSG_MORE);
            }
            if let Some(taken) = self.splice(spans)? {
                return Ok(taken);
            }
        }
        let message = self.gather(&[Span::of(head)], spans);
        // SAFETY: the kernel only reads the spans, and reports one that it cannot.
        count(unsafe { libc::sendmsg(self.socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) })
    }

    fn flush(&mut self) -> io::Result<bool> {
        if let Some(pipe) = &mut self.pipe {
            pipe.drain(&self.socket)?;
        }
        if let Some(pipe) = self.pipe.take_if(|pipe| pipe.is_empty()) {
            self.pipes.put(pipe);
        }
        Ok(self.pipe.is_none())
    }

    unsafe fn receive(&mut self, spans: &[Span], spare: Span) -> io::Result<usize> {
        self.acknowledge()?;
        let socket = self.socket.as_raw_fd();
        // SAFETY: the caller vouches that the kernel may write to all of these.
        let result = unsafe {
            match spans {
                [] => libc::recv(socket, spare.pointer().cast(), spare.len, 0),
                _ => libc::recvmsg(socket, &mut self.gather(spans, &[spare]), 0),
            }
        };
        if result == 0 { Err(hung_up()) } else { count(result) }
    }

    /// Linux acknowledges every second small packet when a read empties the socket. With no reply to carry it, that
    /// costs the reader half a send for each message. So the bytes are only peeked at, and dropped several at a time.
    unsafe fn receive_delaying_ack(&mut self, spare: Span) -> io::Result<usize> {
        if self.peeks == MOST_PEEKS || self.peeked > MOST_PEEKED {
            self.acknowledge()?;
        }
        let mut seen = [MaybeUninit::<u8>::uninit(); MOST_PEEKED];
        let mut message = self.gather(&[Span::of_mut(&mut seen[..self.peeked])], &[spare]);
        // SAFETY: the caller vouches for `spare`, and `seen` outlives the call.
        let result = unsafe { libc::recvmsg(self.socket.as_raw_fd(), &mut message, libc::MSG_PEEK) };
        let fresh = if result == 0 { Err(hung_up()) } else { count(result) }?.saturating_sub(self.peeked);
        self.peeked += fresh;
        self.peeks += u8::from(fresh > 0);
        Ok(fresh)
    }

    fn acknowledge(&mut self) -> io::Result<()> {
        while self.peeked > 0 {
            // SAFETY: with this flag, TCP discards the bytes and stores nothing.
            match count(unsafe { libc::recv(self.socket.as_raw_fd(), null_mut(), self.peeked, libc::MSG_TRUNC) })? {
                // Only a reset takes bytes out of the socket.
                0 => return Err(hung_up()),
                dropped => {
                    self.peeked -= dropped;
                    self.peeks = 0;
                }
            }
        }
        Ok(())
    }

    fn tidy(&mut self, idle: bool) {
        if idle {
            self.vectors = Vec::new();
            self.pipes.clear();
        }
    }

    fn abort(&mut self) {
        _ = self.socket.set_linger(Some(Duration::ZERO));
    }
}
