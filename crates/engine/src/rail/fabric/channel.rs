//! One lane on a fabric: its stream travels as messages, and its bulk is lent and read.

use std::io;
use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};
use std::time::Duration;

use polyrail_proto::flow::{HEADER, Kind};
use polyrail_proto::handshake::Terms;
use polyrail_proto::wire::{Loan, WireError};

use super::berth::Berth;
use super::device::Device;
use super::exchange::{Exchange, Tag};
use super::library::Endpoint;
use super::loans::{Lender, MOST_KEYS, borrow};
use super::port::{Next, Port};
use crate::lane::{Lane, Payload};
use crate::memory::copy::{Span, copy};
use crate::memory::guard::Fault;
use crate::rail::{Carriage, Channel, Interest, Puller, Socket, hung_up};

/// Messages that one lane may have waiting for the endpoint. More would only keep small frames from sharing one.
const MOST_WAITING: usize = 4;

pub(crate) struct FabricChannel {
    /// The TCP connection that carried the handshake. It carries no more, but it wakes the lane and shows when the far
    /// end has gone, which a fabric does not.
    tether: Socket,
    hung_up: bool,
    aborted: bool,
    dialled: bool,
    device: Arc<Device>,
    port: Arc<Port>,
    tag: Tag,
    address: Vec<u8>,
    lender: Lender,
    /// The message that was missing at the last tidying.
    gap: Option<u64>,
}

impl FabricChannel {
    pub(super) fn open(device: Arc<Device>, tether: Socket, lane: Weak<Lane>, dialled: bool) -> io::Result<Self> {
        let tag = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let port = Arc::clone(if dialled { &device.dialling } else { &device.listening });
        let (address, lender) = (port.admit(tag, lane, dialled)?, Lender::default());
        Ok(Self { tether, hung_up: false, aborted: false, dialled, device, port, tag, address, lender, gap: None })
    }

    /// Our side of the terms, which name the listener's rail.
    pub fn terms(&self, transport: String, rail: String) -> Terms {
        let reads = self.device.domain.traits().most_read > 0;
        Terms { transport, rail, address: self.address.clone(), tag: self.tag, reads }
    }

    pub fn join(&mut self, theirs: &Terms) -> io::Result<()> {
        self.lender.allowed = theirs.reads && self.device.domain.traits().most_read > 0;
        self.port.connect(self.tag, &theirs.address, theirs.tag)
    }

    /// Has all that we send travel as messages, so that the peer is given no key.
    pub fn lend_nothing(&mut self) {
        self.lender.allowed = false;
    }

    fn with<R>(&self, work: impl FnOnce(&mut Exchange) -> io::Result<R>) -> io::Result<R> {
        self.port.with(self.tag, Next::Stay, work)
    }

    fn check(&self, berth: &Berth) -> io::Result<()> {
        if self.hung_up { Err(hung_up()) } else { berth.check() }
    }

    /// An initiator first takes the replies that have come, since a target may exit as soon as it has sent them.
    fn check_sending(&self, exchange: &mut Exchange) -> io::Result<()> {
        if self.hung_up {
            exchange.poll();
        }
        let berth = exchange.berth(self.tag)?;
        if self.dialled && berth.flow.next().is_some() { Ok(()) } else { self.check(berth) }
    }

    /// Sends our totals, if the far end needs them and no other message has carried them.
    fn report(&self, exchange: &mut Exchange) -> io::Result<()> {
        if let Some(berth) = exchange.berths.get_mut(&self.tag)
            && berth.flow.owes_totals()
            && berth.outbox.len() <= MOST_WAITING
        {
            Exchange::say(&mut exchange.pool, berth, Kind::Totals, &[])?;
        }
        exchange.pump(self.tag);
        Ok(())
    }
}

fn has_room(berth: &Berth) -> bool {
    berth.flow.has_credit() && berth.outbox.len() < MOST_WAITING
}

/// Moves bytes from spans to spans, as far as both reach.
struct Cursor<I> {
    spans: I,
    current: Span,
    /// A copy has met a page that is unmapped or protected, and nothing more is moved.
    faulted: bool,
}

impl<I: Iterator<Item = Span>> Cursor<I> {
    fn new(spans: I) -> Self {
        Self { spans, current: Span::of(&[]), faulted: false }
    }

    fn has_more(&mut self) -> bool {
        if self.current.len == 0 {
            self.current = self.spans.find(|span| span.len > 0).unwrap_or(self.current);
        }
        self.current.len > 0 && !self.faulted
    }

    /// Pairs its next bytes with those of `other`, and returns how many.
    fn zip(&mut self, mut other: Span, mut each: impl FnMut(Span, Span) -> Result<(), Fault>) -> usize {
        let mut done = 0;
        while other.len > 0 && self.has_more() {
            let len = other.len.min(self.current.len);
            match each(self.current.split_front(len), other.split_front(len)) {
                Ok(()) => done += len,
                Err(Fault) => self.faulted = true,
            }
        }
        done
    }

    /// As with a system call, a fault is an error only if nothing was moved before it.
    fn result(&self, moved: usize) -> io::Result<usize> {
        if self.faulted && moved == 0 { Err(Fault.into()) } else { Ok(moved) }
    }
}

/// Applies a message about one of the peer's keys. A key that cannot be imported only makes its loans fail.
fn note_key(endpoint: &mut dyn Endpoint, berth: &mut Berth, kind: Kind, body: &[u8]) -> io::Result<()> {
    let (region, key) = body.split_first_chunk().ok_or(io::Error::other(WireError::Malformed("key")))?;
    let region = u64::from_le_bytes(*region);
    berth.stale_keys.extend(berth.keys.remove(&region));
    if berth.queued.is_empty() && berth.reading == 0 {
        berth.stale_keys.drain(..).for_each(|key| endpoint.release(key));
    }
    let has_room = berth.keys.len() + berth.stale_keys.len() < 2 * MOST_KEYS;
    if let Some(peer) = berth.peer.filter(|_| kind == Kind::Key && has_room && berth.failure.is_none()) {
        berth.keys.extend(endpoint.import(peer, key).map(|key| (region, key)));
    }
    Ok(())
}

impl Channel for FabricChannel {
    fn socket(&self) -> &Socket {
        &self.tether
    }

    fn is_connected(&self) -> bool {
        self.with(|exchange| Ok(exchange.berth(self.tag)?.flow.has_heard())).unwrap_or(false)
    }

    fn carriage(&mut self, payload: &Payload, loans: &mut Vec<Loan>) -> Carriage {
        if !self.lender.lend(&self.device, &self.port, self.tag, payload, loans) {
            loans.clear();
        }
        if loans.is_empty() { Carriage::Copied } else { Carriage::Lent }
    }

    fn lend_from_gpu(&mut self, payload: &Payload, loans: &mut Vec<Loan>) -> bool {
        let traits = self.device.domain.traits();
        payload.by_region().all(|(memory, _)| traits.takes(memory.backing.medium))
            && self.carriage(payload, loans) == Carriage::Lent
    }

    unsafe fn send(&mut self, head: &[u8], spans: &[Span], _carriage: Carriage) -> io::Result<usize> {
        let (mut from, mut sent) = (Cursor::new([Span::of(head)].into_iter().chain(spans.iter().copied())), 0);
        let room = self.device.domain.traits().message - HEADER;
        // SAFETY: the caller vouches for the source, and the destination is a buffer that only we have.
        let fill = |from: Span, to: Span| unsafe { copy(to.address, from.address, to.len) };
        self.with(|exchange| {
            self.check_sending(exchange)?;
            if !has_room(exchange.berth(self.tag)?) {
                exchange.poll();
            }
            while from.has_more() && has_room(exchange.berth(self.tag)?) {
                let buffer = exchange.pool.take()?;
                let body = from.zip(Span { address: buffer.span.address + HEADER, len: room }, fill);
                if body == 0 {
                    exchange.pool.put(buffer);
                    break;
                }
                Exchange::queue(exchange.berth(self.tag)?, Kind::Bytes, buffer, body);
                sent += body;
                exchange.pump(self.tag);
            }
            from.result(sent)
        })
    }

    fn flush(&mut self) -> io::Result<bool> {
        self.with(|exchange| self.report(exchange)).map(|()| true)
    }

    unsafe fn receive(&mut self, spans: &[Span], spare: Span) -> io::Result<usize> {
        let (mut to, mut received) = (Cursor::new(spans.iter().copied().chain([spare])), 0);
        // SAFETY: the caller vouches for the destination, and the source is a message that we own.
        let store = |to: Span, from: Span| unsafe { copy(to.address, from.address, to.len) };
        self.with(|exchange| {
            if exchange.berth(self.tag)?.flow.next().is_none() {
                exchange.poll();
            }
            let Some(berth) = exchange.berths.get_mut(&self.tag) else { return Ok(0) };
            while let Some((kind, body)) = berth.flow.next().filter(|_| to.has_more()) {
                if kind == Kind::Bytes {
                    let stored = to.zip(Span::of(body), store);
                    berth.flow.consume(stored);
                    received += stored;
                } else {
                    let body = body.to_vec();
                    berth.flow.consume(body.len());
                    note_key(&mut *exchange.endpoint, berth, kind, &body)?;
                }
            }
            if received == 0 {
                self.check(berth)?;
            }
            self.report(exchange)?;
            to.result(received)
        })
    }

    fn puller(&mut self) -> Option<&mut dyn Puller> {
        Some(self)
    }

    fn awaits_bulk(&self) -> bool {
        self.with(|exchange| Ok(exchange.berth(self.tag)?.has_bulk())).unwrap_or(false)
    }

    fn prepare_to_sleep(&mut self, wanted: Interest) -> Interest {
        let has_work = self.port.with(self.tag, Next::Sleep, |exchange| {
            self.report(exchange)?;
            let berth = exchange.berth(self.tag)?;
            self.check(berth)?;
            Ok(berth.has_pulled() || (wanted.read && berth.flow.next().is_some()) || (wanted.write && has_room(berth)))
        });
        // The tether is always writable, so asking for that wakes us at once.
        Interest { read: true, write: has_work.unwrap_or(true) }
    }

    fn wake(&mut self) {
        // Its only bytes are probes, which need no answer but the kernel's.
        self.hung_up |= match self.tether.recv(&mut [MaybeUninit::uninit(); 256]) {
            Ok(count) => count == 0,
            Err(error) => !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted),
        };
    }

    fn tidy(&mut self, _idle: bool) {
        // A connection that broke and came back by itself may have lost a message, and told neither end.
        let gap = self.with(|exchange| Ok(exchange.berth(self.tag)?.flow.gap())).unwrap_or(None);
        if gap.is_some() && std::mem::replace(&mut self.gap, gap) == gap {
            _ = self.tether.shutdown(std::net::Shutdown::Both);
        }
    }

    fn abort(&mut self) {
        self.aborted = true;
        _ = self.tether.set_linger(Some(Duration::ZERO));
    }

    fn note(&self) -> String {
        let how = if self.lender.allowed { "messages and remote reads" } else { "messages alone" };
        format!("{}, by {how}", self.device.domain.traits().description)
    }
}

impl Puller for FabricChannel {
    fn start(&mut self, loans: &[Loan], payload: Option<&Payload>) -> io::Result<()> {
        borrow(&self.device, &self.port, self.tag, loans, payload)
    }

    fn finish(&mut self) -> io::Result<Option<bool>> {
        self.with(|exchange| {
            if !exchange.berth(self.tag)?.has_pulled() {
                exchange.poll();
            }
            let berth = exchange.berth(self.tag)?;
            let Some(pull) = berth.pulls.pop_front_if(|pull| pull.reads_left == 0) else {
                return self.check(berth).map(|()| None);
            };
            berth.first_pull += 1;
            berth.flow.return_loan(pull.refused);
            Ok(Some(!pull.failed))
        })
    }
}

impl Drop for FabricChannel {
    fn drop(&mut self) {
        self.port.evict(self.tag, !self.aborted && !self.hung_up);
    }
}
