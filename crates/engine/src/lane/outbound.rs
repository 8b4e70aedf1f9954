//! The initiator's end of a lane: it sends the requests that the protocol deals to it, and collects their replies.

use std::collections::VecDeque;

use polyrail_proto::LaneId;
use polyrail_proto::initiator::{Op, Request};
use polyrail_proto::slice::Slice;
use polyrail_proto::wire::{Card, Header, Loan, Reply, ReplyFrame, RequestFrame, Status, WireError};

use super::pulls::Pulls;
use super::stream::{Stream, pull};
use super::{BUDGET, Broken, Payload};
use crate::link::Link;
use crate::rail::{Carriage, Channel};
use crate::shared::Shared;

#[derive(Default)]
pub(super) struct Outbound {
    requests: VecDeque<Request>,
    taken: Vec<Request>,
    /// The write whose payload is going out.
    sending: Option<(u64, Carriage)>,
    source: Payload,
    /// Reads that have been sent, oldest first.
    reads: VecDeque<(u64, Slice)>,
    /// The oldest read's payload is coming in.
    receiving: bool,
    destination: Payload,
    /// How storing the oldest read's bytes went, once they have all come.
    stored: Option<Reply>,
    /// What the peer has lent for the oldest read, where pulls run in the background. Its reply starts the pull.
    loans: Vec<Loan>,
    pulls: Pulls,
    /// The last read whose bytes have begun to come.
    pub last_stored: Option<u64>,
    replies: Vec<(u64, Reply, Vec<u8>)>,
}

impl Outbound {
    pub fn take_requests(&mut self, link: &Link, lane: LaneId) {
        link.take_requests(lane, &mut self.taken);
        self.requests.extend(self.taken.drain(..));
    }

    /// Sends until the channel is full. Returns whether it stopped early, with more to send.
    pub fn send(&mut self, shared: &Shared, link: &Link, lane: LaneId, stream: &mut Stream) -> Result<bool, Broken> {
        let Stream { channel, tx, .. } = stream;
        let (channel, stop_at) = (&mut **channel, tx.moved + BUDGET);
        loop {
            if let Some((id, carriage)) = self.sending {
                tx.send(channel, &mut self.source, carriage)?;
                if let Some(failure) = self.source.failure {
                    // Padding would write bytes that the source never held.
                    link.faulted(shared, lane, id, failure.status);
                    return Err(std::io::Error::other("a write's source could not be read").into());
                } else if self.source.left() > 0 {
                    return Ok(false);
                }
                self.source.clear();
                self.sending = None;
            }
            let proceed = tx.moved < stop_at && tx.has_room(channel)?;
            let Some(request) = self.requests.pop_front_if(|_| proceed) else {
                return Ok(tx.flush(channel)? && !self.requests.is_empty());
            };
            tx.loans.clear();
            if let Op::Write(slice) = &request.op {
                self.source.of_slice(&shared.table, slice);
                self.sending = Some((request.id, tx.carriage(channel, &mut self.source)));
            }
            RequestFrame::encode(&request, &tx.loans, &mut tx.bytes);
            if let Op::Read(slice) = request.op {
                self.reads.push_back((request.id, slice));
            }
        }
    }

    /// Takes in what has come, and reports it. Returns whether it stopped early, with more buffered.
    pub fn receive(&mut self, shared: &Shared, link: &Link, lane: LaneId, stream: &mut Stream) -> Result<bool, Broken> {
        let before = stream.rx.moved;
        let more = self.read_frames(shared, link, stream);
        if stream.rx.moved != before || !self.replies.is_empty() {
            link.replied(shared, lane, self.replies.drain(..))?;
        }
        more
    }

    fn read_frames(&mut self, shared: &Shared, link: &Link, stream: &mut Stream) -> Result<bool, Broken> {
        while let Some((id, reply)) = self.pulls.finish(stream)? {
            self.replies.push((id, reply, Vec::new()));
        }
        let stop_at = stream.rx.moved + BUDGET;
        loop {
            if self.receiving {
                if !stream.rx.receive(&mut *stream.channel, &mut self.destination)? {
                    return Ok(false);
                }
                (self.receiving, self.stored) = (false, Some(self.destination.finish()));
            }
            let Some((header, body)) = stream.rx.frame()? else {
                // A caller may be waiting for a reply in hand, so that comes before another look at the channel.
                if !self.replies.is_empty() || !stream.fill()? {
                    return Ok(false);
                }
                continue;
            };
            let mut pulled = 0;
            match ReplyFrame::decode(&header, body)? {
                ReplyFrame::Done(reply, body) => self.done(&mut *stream.channel, header.id.get(), reply, body)?,
                _ if stream.rx.moved >= stop_at => return Ok(true),
                ReplyFrame::Data([]) => {
                    self.begin_data(shared, &header, Some(header.payload.get().into()))?;
                    self.receiving = true;
                }
                ReplyFrame::Data(loans) if stream.channel.puller().is_some() => {
                    self.begin_data(shared, &header, None)?;
                    self.loans.extend_from_slice(loans);
                    self.stored = Some(Reply { unconfirmed: true, ..Reply::ok(0) });
                }
                ReplyFrame::Data(loans) => {
                    pulled = self.begin_data(shared, &header, None)?;
                    let stored = pull(&mut *stream.channel, loans, &mut self.destination, &shared.crew)?;
                    self.stored = Some(Reply { unconfirmed: true, ..stored });
                }
                ReplyFrame::Card(card) => link.learn(shared, Card::decode(card)?.into(), None),
            }
            stream.rx.moved += pulled;
            stream.rx.consume(header.buffered());
        }
    }

    /// Checks that data is the oldest read's, and returns its size.
    fn begin_data(&mut self, shared: &Shared, header: &Header, bytes: Option<u64>) -> Result<u64, WireError> {
        match self.reads.front() {
            Some((id, slice))
                if header.id == *id && self.stored.is_none() && bytes.is_none_or(|it| it == slice.bytes()) =>
            {
                self.destination.of_slice(&shared.table, slice);
                self.last_stored = Some(*id);
                Ok(slice.bytes())
            }
            _ => Err(WireError::Malformed("data for no read")),
        }
    }

    fn done(&mut self, channel: &mut dyn Channel, id: u64, mut reply: Reply, body: &[u8]) -> Result<(), Broken> {
        // A reply out of turn would let a transfer end while this lane still uses its memory.
        let unsent = self.sending.map(|(id, _)| id).or(self.requests.front().map(|request| request.id));
        let early = unsent.is_some_and(|unsent| id >= unsent) || self.reads.front().is_some_and(|(read, _)| id > *read);
        if early || self.pulls.latest().is_some_and(|pulled| id <= pulled) {
            return Err(WireError::Malformed("reply out of turn").into());
        }
        if self.reads.pop_front_if(|(read, _)| *read == id).is_some() {
            reply = match self.stored.take() {
                _ if reply.status != Status::Ok => reply,
                Some(stored) => Reply { unconfirmed: reply.unconfirmed || stored.unconfirmed, ..stored },
                None => return Err(WireError::Malformed("read without data").into()),
            };
            if let Some(puller) = channel.puller().filter(|_| !self.loans.is_empty()) {
                self.pulls.start(puller, id, &self.loans, &mut self.destination, reply)?;
                self.loans.clear();
                return Ok(());
            }
        }
        self.replies.push((id, reply, body.to_vec()));
        Ok(())
    }

    pub fn trim(&mut self) {
        if self.sending.is_none() && self.requests.is_empty() && self.reads.is_empty() && self.pulls.is_empty() {
            *self = Self::default();
        }
    }
}
