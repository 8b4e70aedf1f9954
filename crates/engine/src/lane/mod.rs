//! A lane: one connection, which any thread may drive.
//!
//! All of a lane's I/O happens under its lock and never blocks. So to close a lane is to take that lock, after which it
//! touches no memory: that is both the local drain and the target's fence. Locks are taken in the order lane, link,
//! custody.

mod custody;
mod guests;
mod inbound;
mod opening;
mod outbound;
mod payload;
mod pulls;
mod stage;
mod stream;

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use guests::Guests;
pub(crate) use payload::Payload;
use polyrail_proto::pairing::{Failure, FailureKind, Route};
use polyrail_proto::wire::WireError;
use polyrail_proto::{LaneId, Time};

use self::custody::Custody;
pub(crate) use self::custody::Holder;
use self::inbound::Inbound;
use self::opening::{Accepting, Dialling};
use self::outbound::Outbound;
use self::stream::Stream;
use crate::link::Link;
use crate::progress::{Key, Source, nanos};
use crate::rail::{Channel, Interest, Rail};
use crate::shared::Shared;
use crate::sync::{lock, try_lock};

/// Bytes that a lane moves in one direction before it lets the thread look at others.
const BUDGET: u64 = 1 << 20;
/// A lane that moves this much in one turn carries bulk, and is taken to for a while.
const BULK_TURN: u64 = 128 << 10;
const BULK_LASTS: Duration = Duration::from_millis(2);

/// Why a lane must close.
pub(crate) struct Broken(pub Failure);

impl From<io::Error> for Broken {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::ConnectionRefused => FailureKind::Refused,
            // Its rail closed it for another lane's sake.
            io::ErrorKind::Interrupted => FailureKind::Retired,
            _ => FailureKind::Lost,
        };
        Self(Failure::new(kind, error.to_string()))
    }
}

impl From<WireError> for Broken {
    fn from(error: WireError) -> Self {
        Self(error.into())
    }
}

impl From<Failure> for Broken {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

#[expect(clippy::large_enum_variant, reason = "a lane is on the heap already, and a box would slow every frame")]
enum Role {
    Dialling(Dialling),
    Outbound(Outbound),
    Accepting(Accepting),
    Inbound(Inbound),
}

struct Running {
    stream: Stream,
    role: Role,
    /// It stopped early, and has work that no event would announce.
    more: bool,
    moved_at_tidy: u64,
}

pub(crate) struct Lane {
    pub key: Key,
    pub rail: Arc<dyn Rail>,
    /// The peer and our id for the lane, if we dialled it.
    pub dialled: Option<(Arc<Link>, LaneId)>,
    /// `None` once it has closed.
    running: Mutex<Option<Running>>,
    pub custody: Custody,
    /// A fence wants it closed.
    condemned: AtomicBool,
    notified: AtomicBool,
    /// In nanoseconds.
    bulk_until: AtomicU64,
}

/// How much of its work a drive does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Only sending, by a thread that will not stay.
    Send,
    All,
}

impl Lane {
    /// Starts a connection's handshake: as its dialler, or else as its listener.
    pub fn start(
        shared: &Shared,
        rail: Arc<dyn Rail>,
        channel: Box<dyn Channel>,
        dialled: Option<(Arc<Link>, LaneId, &Route)>,
    ) -> io::Result<Arc<Self>> {
        let (key, socket, mut stream) = (shared.poller.new_key(), Arc::clone(channel.socket()), Stream::new(channel));
        let role = match &dialled {
            Some((_, _, route)) => Role::Dialling(Dialling::new(route)),
            None => Role::Accepting(Accepting::greet(shared, &mut stream)?),
        };
        let lane = Arc::new(Self {
            key,
            rail,
            dialled: dialled.map(|(link, id, _)| (link, id)),
            running: Mutex::new(Some(Running { stream, role, more: false, moved_at_tidy: 0 })),
            custody: Custody::new(key, Arc::clone(&socket)),
            condemned: AtomicBool::new(false),
            notified: AtomicBool::new(false),
            bulk_until: AtomicU64::new(0),
        });
        if lane.dialled.is_none() {
            shared.guests.arrive(shared, key);
        }
        shared.poller.add(key, &socket, Source::Lane(Arc::clone(&lane)), Interest { read: true, write: true })?;
        Ok(lane)
    }

    /// Drives the lane, and then does what follows from that. Returns whether it made progress.
    pub fn run(&self, shared: &Shared) -> bool {
        let progress = self.drive(shared, Reach::All) == Some(true);
        match &self.dialled {
            Some((link, _)) if progress => link.act(shared),
            None if self.notified.load(Relaxed) && self.notified.swap(false, SeqCst) => shared.inbox.wake(),
            _ => {}
        }
        progress
    }

    /// Does the I/O that can be done now, and returns whether there was any. `None` if another thread is at it.
    pub fn drive(&self, shared: &Shared, reach: Reach) -> Option<bool> {
        let mut slot = try_lock(&self.running)?;
        let Some(running) = slot.as_mut() else { return Some(false) };
        // Replies that were left in the buffer last time move no bytes now, but must still be acted on.
        let (before, resumed) = (running.stream.moved(), running.more && self.dialled.is_some());
        if let Err(Broken(failure)) = self.step(shared, running, reach) {
            self.shut(shared, &mut slot, failure);
            return Some(true);
        }
        // A full drive may have used up the very signal that would have woken the sleeping lane.
        let changed = reach == Reach::All || running.more || running.stream.tx.blocked;
        if changed && self.custody.holder() == Holder::Poller {
            self.custody.arm(&shared.poller, Holder::Poller, running.prepare_to_sleep());
        }
        let moved = running.stream.moved() - before;
        if moved >= BULK_TURN {
            self.bulk_until.store(nanos(shared.now() + BULK_LASTS), Relaxed);
        }
        Some(resumed || moved > 0)
    }

    pub fn carries_bulk(&self, now: Time) -> bool {
        nanos(now) < self.bulk_until.load(Relaxed)
    }

    fn step(&self, shared: &Shared, running: &mut Running, reach: Reach) -> Result<(), Broken> {
        let Running { stream, role, more, .. } = running;
        if self.condemned.load(Relaxed) {
            return Err(fenced().into());
        }
        if reach == Reach::All && self.custody.take_event() {
            stream.channel.wake();
        }
        let wanted = self.custody.take_work();
        match (&mut *role, &self.dialled) {
            (Role::Outbound(outbound), Some((link, id))) => {
                if wanted {
                    outbound.take_requests(link, *id);
                }
                let unsent = outbound.send(shared, link, *id, stream)?;
                *more = unsent | if reach == Reach::All { outbound.receive(shared, link, *id, stream)? } else { *more };
            }
            (Role::Inbound(inbound), _) => {
                let served = inbound.serve(shared, stream, self.custody.holder() != Holder::Poller);
                if std::mem::take(&mut inbound.notified) {
                    self.notified.store(true, SeqCst);
                }
                *more = served?;
            }
            (Role::Dialling(dialling), Some((link, id))) => {
                if dialling.advance(shared, self, link, *id, stream)? {
                    (*role, *more) = (Role::Outbound(Outbound::default()), true);
                }
            }
            (Role::Accepting(accepting), _) => {
                if let Some(inbound) = accepting.advance(shared, self, stream)? {
                    (*role, *more) = (Role::Inbound(inbound), true);
                }
            }
            (Role::Outbound(_) | Role::Dialling(_), None) => {}
        }
        Ok(())
    }

    /// Hands the lane to the poller, if `from` still has it.
    pub fn sleep(&self, shared: &Shared, from: Holder) {
        if let Some(running) = lock(&self.running).as_mut() {
            running.hurry();
            self.custody.arm(&shared.poller, from, running.prepare_to_sleep());
            shared.tidy_soon();
        }
    }

    pub fn awaits_bulk(&self) -> bool {
        try_lock(&self.running).is_some_and(|slot| slot.as_ref().is_some_and(|it| it.stream.channel.awaits_bulk()))
    }

    /// Whether a thread is inside it now.
    pub fn is_driven(&self) -> bool {
        try_lock(&self.running).is_none()
    }

    pub fn path_works(&self) -> bool {
        self.custody.socket().is_some_and(|socket| self.rail.path_works(&socket))
    }

    pub fn note(&self) -> String {
        lock(&self.running).as_ref().map(|running| running.stream.channel.note()).unwrap_or_default()
    }

    /// Releases what it no longer needs. Returns whether it has been in use since the last call.
    pub fn tidy(&self) -> bool {
        let Some(mut slot) = try_lock(&self.running) else { return true };
        let Some(Running { stream, role, moved_at_tidy, .. }) = slot.as_mut() else { return false };
        let idle = std::mem::replace(moved_at_tidy, stream.moved()) == stream.moved();
        stream.channel.tidy(idle);
        if idle {
            stream.tx.trim();
            stream.rx.trim();
            match role {
                Role::Outbound(outbound) => outbound.trim(),
                Role::Inbound(inbound) => inbound.trim(),
                _ => {}
            }
        }
        !idle
    }

    /// Closes it. When this returns it touches no memory. Call [`Link::act`] afterwards for one that we dialled.
    pub fn close(&self, shared: &Shared, failure: Failure) {
        self.shut(shared, &mut lock(&self.running), failure);
    }

    /// Closes it now, or has the thread that is inside it do so.
    fn condemn(&self, shared: &Shared) {
        self.condemned.store(true, SeqCst);
        if let Some(mut slot) = try_lock(&self.running) {
            self.shut(shared, &mut slot, fenced());
        }
    }

    fn shut(&self, shared: &Shared, slot: &mut Option<Running>, failure: Failure) {
        if let Some(running) = slot.as_mut() {
            running.hurry();
        }
        let Some(Running { mut stream, role, .. }) = slot.take() else { return };
        // A target's last replies are worth delivering. An initiator's last requests are better lost.
        if self.dialled.is_some() || self.condemned.load(Relaxed) {
            stream.channel.abort();
        }
        self.custody.close(&shared.poller);
        // A fabric's channel waits here until none of its reads can land.
        drop(stream);
        match (role, &self.dialled) {
            (Role::Inbound(Inbound { guest, lane, receipts, .. }), _) => {
                log::debug!("a lane from {:?} closed: {failure}", guest.name);
                shared.guests.depart(shared, guest.incarnation, lane, receipts);
            }
            (role, Some((link, id))) => {
                if let Role::Outbound(Outbound { last_stored: Some(request), .. }) = role {
                    link.stored_up_to(*id, request);
                }
                link.closed(shared, *id, failure);
            }
            (_, None) => shared.guests.turn_away(shared, self.key, &failure),
        }
    }
}

fn fenced() -> Failure {
    Failure::new(FailureKind::Retired, "its initiator fenced it")
}

impl Running {
    fn hurry(&mut self) {
        if let Role::Inbound(inbound) = &mut self.role {
            inbound.hurry(&mut self.stream);
        }
    }

    /// What to watch its socket for. One with work in hand asks for room to write, which is there at once.
    fn prepare_to_sleep(&mut self) -> Interest {
        let blocked = self.stream.tx.blocked;
        let wanted = match &self.role {
            Role::Dialling(dialling) => Interest { read: true, write: blocked || !dialling.connected },
            // A target that cannot send stops reading, which is what slows its initiator down.
            Role::Inbound(inbound) => Interest { read: inbound.wants_bytes(blocked), write: blocked },
            _ => Interest { read: true, write: blocked },
        };
        let interest = self.stream.channel.prepare_to_sleep(wanted);
        Interest { write: interest.write || self.more, ..interest }
    }
}
