//! The target's end of a lane: it checks each request, applies it and answers, in order.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::time::Duration;

use polyrail_proto::handshake::Guest;
use polyrail_proto::target::Receipts;
use polyrail_proto::wire::{Extent, Header, Reply, ReplyFrame, RequestFrame, Rights, Status, WireError, flag, kind};
use polyrail_proto::{LaneId, Time};

use super::pulls::Pulls;
use super::stream::{Sender, Stream, pull};
use super::{BUDGET, Broken, Payload};
use crate::memory::Table;
use crate::monitor::RailMeter;
use crate::rail::{Carriage, Channel};
use crate::shared::Shared;

/// Unhurried replies share a send until there are this many, or the first is this old.
const MOST_DEFERRED: u8 = 32;
const DEFERRED_FOR: Duration = Duration::from_millis(1);

/// The request whose payload is under way.
#[derive(Clone, Copy)]
enum Stage {
    Between,
    Receiving(u64),
    Sending(u64, Carriage),
}

pub(super) struct Inbound {
    pub guest: Guest,
    pub lane: LaneId,
    pub receipts: Receipts,
    /// The revision of our card that the initiator has.
    revision: u64,
    stage: Stage,
    payload: Payload,
    pulls: Pulls,
    /// The next request has come, and waits for pulls to end.
    held_back: bool,
    last_succeeded: bool,
    /// How many unhurried replies are unsent, or `MOST_DEFERRED` if anything else is.
    deferred: u8,
    deferred_until: Time,
    /// It has queued a notification, whose waiters are to be woken.
    pub notified: bool,
    meter: Option<Arc<RailMeter>>,
}

impl Inbound {
    pub fn new(guest: Guest, lane: LaneId, revision: u64, meter: Option<Arc<RailMeter>>) -> Self {
        let (receipts, payload, pulls, stage) =
            (Receipts::default(), Payload::default(), Pulls::default(), Stage::Between);
        let (held_back, last_succeeded, notified) = (false, false, false);
        Self {
            guest,
            lane,
            receipts,
            revision,
            stage,
            payload,
            pulls,
            held_back,
            last_succeeded,
            deferred: 0,
            deferred_until: Time::ZERO,
            notified,
            meter,
        }
    }

    fn may_defer(&mut self, now: Time, tx: &Sender) -> bool {
        if self.deferred == 0 {
            self.deferred_until = if tx.bytes.is_empty() { now + DEFERRED_FOR } else { now };
        }
        self.deferred < MOST_DEFERRED && now < self.deferred_until
    }

    /// Sends the replies that it has held back. A failure shows again in the next turn.
    pub fn hurry(&mut self, stream: &mut Stream) {
        if std::mem::take(&mut self.deferred) > 0 {
            _ = stream.flush();
        }
        _ = stream.channel.acknowledge();
    }

    /// Serves until the channel has nothing more, or no room. Returns whether it stopped early.
    /// It holds replies back only for a thread that `stays`, and that will [hurry](Inbound::hurry) them when it leaves.
    pub fn serve(&mut self, shared: &Shared, stream: &mut Stream, stays: bool) -> Result<bool, Broken> {
        let (stop_at, deferred_before) = (stream.moved() + BUDGET, self.deferred);
        while self.continue_payload(stream)? && stream.tx.has_room(&mut *stream.channel)? {
            if self.revision != shared.roster.revision() {
                let card = shared.roster.card();
                ReplyFrame::encode_card(&card.encode(), &mut stream.tx.bytes);
                (self.revision, self.deferred) = (card.revision, MOST_DEFERRED);
            }
            let early = stream.moved() >= stop_at;
            let Some((header, body)) = stream.rx.frame()?.filter(|_| !early) else {
                if stays && (1..MOST_DEFERRED).contains(&self.deferred) && !early && !stream.tx.blocked {
                    if self.deferred == deferred_before && stream.rx.fill_unhurried(&mut *stream.channel)? {
                        continue;
                    }
                    return Ok(false);
                }
                self.deferred = 0;
                // Replies go out before the next look at the channel, since the initiator may be waiting for them.
                if !stream.flush()? || early || !stream.fill()? {
                    return Ok(early && !stream.tx.blocked);
                }
                continue;
            };
            // Only lent writes may overlap. Any other request is applied after all that came before it.
            let overlaps = header.kind == kind::WRITE && header.flags == flag::LENT && !self.pulls.is_full();
            self.held_back = !self.pulls.is_empty() && !overlaps;
            if self.held_back {
                return Ok(stream.flush().map(|_| false)?);
            }
            let request = RequestFrame::decode(&header, body)?;
            let is_unhurried = header.has(flag::UNHURRIED) && matches!(request, RequestFrame::Notify(_));
            self.deferred = if is_unhurried && self.may_defer(shared.now(), &stream.tx) {
                self.deferred + 1
            } else {
                MOST_DEFERRED
            };
            let Some(pulled) = self.begin(shared, &header, request, &mut *stream.channel, &mut stream.tx)? else {
                return Ok(stream.flush()?);
            };
            stream.rx.moved += pulled;
            stream.rx.consume(header.buffered());
        }
        Ok(false)
    }

    /// Returns whether no payload is under way any more.
    fn continue_payload(&mut self, stream: &mut Stream) -> Result<bool, Broken> {
        while let Some((id, reply)) = self.pulls.finish(stream)? {
            self.held_back = false;
            self.answer(id, reply, &[], &mut stream.tx);
        }
        let Stream { channel, tx, rx } = stream;
        let (id, unconfirmed) = match self.stage {
            Stage::Between => return Ok(true),
            Stage::Receiving(id) => {
                if self.payload.left() > rx.buffered().len() {
                    tx.flush(&mut **channel)?;
                }
                rx.receive(&mut **channel, &mut self.payload)?;
                (id, false)
            }
            Stage::Sending(id, carriage) => {
                tx.send(&mut **channel, &mut self.payload, carriage)?;
                if self.payload.failure.is_some() {
                    tx.pad(&mut **channel, &mut self.payload)?;
                }
                (id, carriage != Carriage::Copied)
            }
        };
        if self.payload.left() == 0 {
            let reply = Reply { unconfirmed, ..self.payload.finish() };
            self.answer(id, reply, &[], tx);
        }
        Ok(matches!(self.stage, Stage::Between))
    }

    /// Whether it would read. In the middle of a write it does so even while its replies are `blocked`.
    pub fn wants_bytes(&self, blocked: bool) -> bool {
        matches!(self.stage, Stage::Receiving(_)) || !(blocked || self.held_back)
    }

    /// Applies a request or starts its payload, and returns how many bytes it pulled. `None`: offer it again shortly.
    fn begin(
        &mut self,
        shared: &Shared,
        header: &Header,
        request: RequestFrame,
        channel: &mut dyn Channel,
        tx: &mut Sender,
    ) -> Result<Option<u64>, Broken> {
        let (id, table) = (header.id.get(), &shared.table);
        self.receipts.settle(header.value.get());
        if matches!(request, RequestFrame::Write(..) | RequestFrame::Atomic(_) | RequestFrame::Notify(_)) {
            self.receipts.begin(id)?;
        }
        let (mut body, mut pulled) = (Vec::new(), 0);
        let reply = match request {
            _ if header.has(flag::CHAINED) && !self.last_succeeded => return Ok(self.discard(header, Status::Skipped)),
            RequestFrame::Write(extents, []) => {
                self.accept(table, extents, Rights::Write);
                self.stage = Stage::Receiving(id);
                return Ok(Some(0));
            }
            RequestFrame::Write(extents, loans) => {
                self.accept(table, extents, Rights::Write);
                if let Some(puller) = channel.puller() {
                    self.pulls.start(puller, id, loans, &mut self.payload, Reply::ok(0))?;
                    return Ok(Some(0));
                }
                pulled = self.payload.total() as u64;
                pull(channel, loans, &mut self.payload, &shared.crew)?
            }
            RequestFrame::Read(extents) => {
                // A trailer's bytes must be no older than those of the read before it.
                fence(Acquire);
                self.accept(table, extents, Rights::Read);
                if self.payload.failure.is_none() {
                    self.stage = Stage::Sending(id, tx.carriage(channel, &mut self.payload));
                    ReplyFrame::encode_data(id, self.payload.total() as u64, &tx.loans, &mut tx.bytes);
                    return Ok(Some(0));
                }
                self.payload.finish()
            }
            RequestFrame::Confirm(regions) => {
                let is_gone = |region: &u64| !table.get(*region).is_ok_and(|memory| !memory.is_revoked());
                let gone = regions.iter().map(|region| region.get()).find(is_gone);
                gone.map_or(Reply::ok(0), |region| Reply::refusal(Status::Stale, region))
            }
            RequestFrame::Atomic(op) => {
                let old = table.get(op.region).and_then(|memory| memory.atomic(&op, Rights::ReadWrite));
                old.map_or_else(|status| Reply::refusal(status, op.region), Reply::ok)
            }
            RequestFrame::Notify(message) if shared.inbox.push(&self.guest, message) => {
                self.notified = true;
                Reply::ok(0)
            }
            RequestFrame::Notify(_) => Reply::refusal(Status::QueueFull, 0),
            RequestFrame::List(from) => {
                body = table.list(from).to_bytes();
                Reply::ok(0)
            }
            RequestFrame::Ping => Reply::ok(0),
            RequestFrame::Fence(lane) if lane == self.lane => return Err(WireError::Malformed("fence").into()),
            RequestFrame::Fence(lane) => {
                let Some((reply, receipts)) = shared.guests.fence(shared, self.guest.incarnation, lane) else {
                    return Ok(None);
                };
                body = receipts;
                reply
            }
        };
        self.answer(id, reply, &body, tx);
        Ok(Some(pulled))
    }

    /// Starts on the payload that a request names.
    fn accept(&mut self, table: &Table, extents: &[Extent], wanted: Rights) {
        self.payload.of_extents(table, extents, wanted);
        if let Some(meter) = self.meter.as_ref().filter(|_| self.payload.failure.is_none()) {
            meter.served(wanted == Rights::Write, self.payload.total());
        }
    }

    fn discard(&mut self, header: &Header, status: Status) -> Option<u64> {
        self.payload.skip(header.payload.get() as usize, Reply::refusal(status, 0));
        self.stage = Stage::Receiving(header.id.get());
        Some(0)
    }

    fn answer(&mut self, id: u64, reply: Reply, body: &[u8], tx: &mut Sender) {
        self.receipts.finish(id, reply);
        (self.stage, self.last_succeeded) = (Stage::Between, reply.status == Status::Ok);
        ReplyFrame::encode_done(id, reply, body, &mut tx.bytes);
    }

    pub fn trim(&mut self) {
        if matches!(self.stage, Stage::Between) {
            self.payload = Payload::default();
        }
    }
}
