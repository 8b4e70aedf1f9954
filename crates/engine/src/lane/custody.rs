//! Who is looking after a lane, so that its work is never missed and never wakes a second thread.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};

use crate::progress::{Key, Poller};
use crate::rail::{Interest, Socket};
use crate::sync::lock;

/// An open lane always has exactly one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    /// It sleeps, and its socket will wake one worker.
    Poller,
    /// The worker that it woke is spinning on it.
    Worker,
    /// A caller that waits for a transfer is spinning on it. The link's timer takes it back if the caller leaves.
    Caller,
    /// It has closed.
    Nobody,
}

pub(crate) struct Custody {
    key: Key,
    /// Its lock orders changes of holder with their calls to the poller.
    socket: Mutex<Option<Socket>>,
    holder: AtomicU8,
    /// Its socket has been reported ready.
    event: AtomicBool,
    /// There are requests to take, or a card to send.
    work: AtomicBool,
}

fn take(flag: &AtomicBool) -> bool {
    flag.load(SeqCst) && flag.swap(false, SeqCst)
}

impl Custody {
    pub(super) fn new(key: Key, socket: Socket) -> Self {
        let (holder, event, work) =
            (AtomicU8::new(Holder::Poller as u8), AtomicBool::new(false), AtomicBool::new(false));
        Self { key, socket: Mutex::new(Some(socket)), holder, event, work }
    }

    pub fn holder(&self) -> Holder {
        [Holder::Poller, Holder::Worker, Holder::Caller, Holder::Nobody][usize::from(self.holder.load(Relaxed))]
    }

    pub(super) fn socket(&self) -> Option<Socket> {
        lock(&self.socket).clone()
    }

    pub(super) fn take_event(&self) -> bool {
        take(&self.event)
    }

    pub(super) fn take_work(&self) -> bool {
        take(&self.work)
    }

    /// Moves it to `to` if `allowed` by its present holder, and then watches its socket for `interest`.
    fn pass(
        &self,
        poller: &Poller,
        allowed: impl FnOnce(Holder) -> bool,
        to: Holder,
        interest: impl FnOnce() -> Interest,
    ) {
        if let Some(socket) = lock(&self.socket).as_ref().filter(|_| allowed(self.holder())) {
            self.holder.store(to as u8, Relaxed);
            poller.rearm(self.key, socket, interest());
        }
    }

    /// A worker has received its event. Returns whether that worker now holds it.
    pub fn woke(&self) -> bool {
        self.event.store(true, SeqCst);
        let _ordered = lock(&self.socket);
        self.holder.compare_exchange(Holder::Poller as u8, Holder::Worker as u8, Relaxed, Relaxed).is_ok()
    }

    /// Gives it to a caller. Its socket then reports only a hang-up.
    pub fn claim(&self, poller: &Poller) {
        if self.holder() != Holder::Caller {
            self.pass(poller, |_| true, Holder::Caller, Interest::default);
        }
    }

    pub(super) fn arm(&self, poller: &Poller, from: Holder, interest: Interest) {
        let with_work =
            || Interest { write: interest.write || self.work.load(SeqCst) || self.event.load(SeqCst), ..interest };
        self.pass(poller, |holder| holder == from, Holder::Poller, with_work);
    }

    /// Notes new work. Drive the lane next, or [`rouse`](Custody::rouse) it.
    pub fn add_work(&self) {
        self.work.store(true, SeqCst);
    }

    /// Wakes a worker for it, unless a thread has it already.
    pub fn rouse(&self, poller: &Poller) {
        self.pass(poller, |holder| holder == Holder::Poller, Holder::Poller, || Interest { read: true, write: true });
    }

    pub(super) fn close(&self, poller: &Poller) {
        if let Some(socket) = lock(&self.socket).take() {
            self.holder.store(Holder::Nobody as u8, Relaxed);
            poller.remove(self.key, &socket);
        }
    }
}
