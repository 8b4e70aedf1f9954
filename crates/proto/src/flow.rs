//! An ordered stream, made from a fabric's messages, which arrive once each but in any order.
//!
//! Messages are numbered, and a sender stays within [`WINDOW`] of what its peer has consumed. Every message also
//! carries running totals, so one that arrives late says nothing new and does no harm.

use std::collections::VecDeque;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::wire::WireError;

/// The most messages that a receiver holds for one lane.
pub const WINDOW: u64 = 64;

/// The most bytes in a message, with its header.
pub const MAX_MESSAGE: usize = 16 << 10;

/// The bytes before a message's body.
pub const HEADER: usize = size_of::<Header>();

/// What a message's body is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Nothing. It only carries the totals, and takes no number.
    Totals = 0,
    /// The stream's next bytes.
    Bytes = 1,
    /// A region's id and its key, for the exports that follow.
    Key = 2,
    /// The id of a region whose key has been closed.
    Forget = 3,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    tag: U64,
    number: U64,
    consumed: U64,
    returned: U64,
    refused: U32,
    kind: U32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    consumed: u64,
    /// Exports that have been pulled, or never will be.
    returned: u64,
    /// Exports that had better been sent as bytes.
    refused: u32,
}

/// The tag of the lane that a message is for.
pub fn tag_of(message: &[u8]) -> Option<u64> {
    Header::ref_from_prefix(message).ok().map(|(header, _)| header.tag.get())
}

/// One end of a lane.
#[derive(Debug, Default)]
pub struct Flow {
    /// The far end's tag.
    pub far_tag: u64,
    sent: u64,
    ours: Totals,
    /// What the far end was last sent.
    told: Totals,
    theirs: Totals,
    /// From number `ours.consumed` on, with a gap for each that has not come.
    inbox: VecDeque<Option<(Kind, Vec<u8>)>>,
    /// Bytes of the first message's body that have been consumed.
    taken: usize,
    speaks_first: bool,
    spoken: bool,
    heard: bool,
}

impl Flow {
    /// The dialler speaks first and the listener answers, which proves the path both ways.
    pub fn new(speaks_first: bool) -> Self {
        Self { speaks_first, ..Self::default() }
    }

    /// Whether anything has come.
    pub fn has_heard(&self) -> bool {
        self.heard
    }

    /// Whether another numbered message may be sent.
    pub fn has_credit(&self) -> bool {
        self.sent - self.theirs.consumed < WINDOW
    }

    /// Whether the far end should be sent our totals even if there is nothing else to say.
    pub fn owes_totals(&self) -> bool {
        (!self.spoken && (self.speaks_first || self.heard))
            || self.ours.consumed - self.told.consumed >= WINDOW / 2
            || self.ours.returned != self.told.returned
    }

    /// The header of the next message, which must then be sent. Any kind but totals needs credit.
    pub fn stamp(&mut self, kind: Kind) -> [u8; HEADER] {
        let Totals { consumed, returned, refused } = self.ours;
        let header = Header {
            tag: self.far_tag.into(),
            number: self.sent.into(),
            consumed: consumed.into(),
            returned: returned.into(),
            refused: refused.into(),
            kind: (kind as u32).into(),
        };
        self.sent += u64::from(kind != Kind::Totals);
        self.told = self.ours;
        self.spoken = true;
        zerocopy::transmute!(header)
    }

    /// Takes in a message. After an error, close the lane.
    pub fn arrive(&mut self, message: Vec<u8>) -> Result<(), WireError> {
        let malformed = WireError::Malformed("message on a fabric");
        let (header, _) = Header::read_from_prefix(&message).map_err(|_| malformed.clone())?;
        let kinds = [Kind::Totals, Kind::Bytes, Kind::Key, Kind::Forget];
        let kind = *kinds.get(header.kind.get() as usize).ok_or(malformed.clone())?;
        if header.consumed.get() > self.sent || message.len() > MAX_MESSAGE {
            return Err(malformed);
        }
        self.heard = true;
        self.theirs = Totals {
            consumed: self.theirs.consumed.max(header.consumed.get()),
            returned: self.theirs.returned.max(header.returned.get()),
            refused: self.theirs.refused.max(header.refused.get()),
        };
        if kind == Kind::Totals {
            return Ok(());
        }
        let place = header.number.get().checked_sub(self.ours.consumed).filter(|place| *place < WINDOW);
        let place = place.ok_or(malformed.clone())? as usize;
        if self.inbox.len() <= place {
            self.inbox.resize(place + 1, None);
        }
        self.inbox[place].replace((kind, message)).map_or(Ok(()), |_| Err(malformed))
    }

    /// What is left of the next message in order, if that has come.
    pub fn next(&self) -> Option<(Kind, &[u8])> {
        let (kind, message) = self.inbox.front()?.as_ref()?;
        Some((*kind, &message[HEADER + self.taken..]))
    }

    /// Consumes this much of what [`Flow::next`] gave.
    pub fn consume(&mut self, bytes: usize) {
        match self.next() {
            Some((_, left)) if bytes < left.len() => self.taken += bytes,
            Some(_) => {
                self.inbox.pop_front();
                self.taken = 0;
                self.ours.consumed += 1;
            }
            None => {}
        }
    }

    /// The number of a message that later ones are waiting for.
    pub fn gap(&self) -> Option<u64> {
        matches!(self.inbox.front(), Some(None)).then_some(self.ours.consumed)
    }

    /// We are done with the far end's oldest export. If it was `refused`, bytes are to be sent instead for a while.
    pub fn return_export(&mut self, refused: bool) {
        self.ours.returned += 1;
        self.ours.refused = self.ours.refused.saturating_add(refused.into());
    }

    /// How many of our exports the far end is done with.
    pub fn exports_returned(&self) -> u64 {
        self.theirs.returned
    }

    /// How many of our exports the far end has refused.
    pub fn exports_refused(&self) -> u32 {
        self.theirs.refused
    }
}
