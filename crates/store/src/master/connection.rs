//! One connection to the server.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Instant;

use mio::net::TcpStream;
use serde::Serialize;

use crate::net::frame::{self, Incoming, KEPT_BUFFER};
use crate::net::handshake::Opening;
use crate::net::link::SILENCE;
use crate::wire::FromMaster;

/// A connection that leaves this much unread is closed.
const MOST_UNSENT: usize = 2 * frame::MAX_FRAME;

pub struct Connection {
    pub stream: TcpStream,
    pub from: SocketAddr,
    /// The greeting and when it was sent, until the handshake is over.
    pub greeted: Option<(Opening, Instant)>,
    pub incoming: Incoming,
    /// The other end has stopped sending, which no further event will say.
    pub ending: bool,
    /// When the frame that is partly read began, or the sender was last told to wait.
    pub partial_since: Option<Instant>,
    /// It is in the queue of those to be read.
    pub is_queued: bool,
    outgoing: Vec<u8>,
    sent: usize,
}

impl Connection {
    pub fn new(stream: TcpStream, from: SocketAddr) -> Self {
        Self {
            stream,
            from,
            greeted: None,
            incoming: Incoming::default(),
            ending: false,
            partial_since: None,
            is_queued: false,
            outgoing: Vec::new(),
            sent: 0,
        }
    }

    pub fn queue(&mut self, message: &impl Serialize) {
        frame::encode(message, &mut self.outgoing);
    }

    /// Tells the sender of a frame that is slow to arrive that the master is alive. Returns whether it did.
    pub fn answer_slow_sender(&mut self) -> bool {
        if self.incoming.is_empty() || self.greeted.is_some() {
            self.partial_since = None;
            return false;
        }
        let is_due = self.partial_since.get_or_insert_with(Instant::now).elapsed() >= SILENCE / 4;
        if is_due {
            self.partial_since = None;
            self.queue(&FromMaster::Receiving);
        }
        is_due
    }

    /// Sends what the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while self.sent < self.outgoing.len() {
            match self.stream.write(&self.outgoing[self.sent..]) {
                Ok(sent) => self.sent += sent,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && self.outgoing.len() < MOST_UNSENT => {
                    if self.sent > self.outgoing.len() / 2 {
                        self.outgoing.drain(..std::mem::take(&mut self.sent));
                    }
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
        self.sent = 0;
        self.outgoing.clear();
        self.outgoing.shrink_to(KEPT_BUFFER);
        Ok(())
    }
}
