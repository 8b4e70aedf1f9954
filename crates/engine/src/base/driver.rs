//! Which thread drives a lane, so that its work is never missed and never wakes a second thread.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex};

use super::poller::{Key, Poller};
use super::socket::{Interest, Socket};
use super::sync::lock;

/// An open lane always has exactly one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    /// The lane sleeps, and its socket will wake one worker.
    Poller,
    /// The worker that it woke is spinning on it.
    Worker,
    /// A caller that waits for a transfer is spinning on it. A timer takes it back if the caller leaves.
    Caller,
    /// It has closed.
    Nobody,
}

/// One lane's driver, and the reasons to drive it. Rails and copy threads hold this to wake the lane.
pub(crate) struct DriverState {
    pub key: Key,
    poller: Arc<Poller>,
    /// Its lock orders changes of driver with their calls to the poller.
    socket: Mutex<Option<Socket>>,
    driver: AtomicU8,
    /// Its socket has been reported ready.
    event: AtomicBool,
    /// There are requests to take, or a card to send.
    work: AtomicBool,
    /// Another thread has finished something that the lane posted.
    completion: AtomicBool,
}

const BOTH_WAYS: Interest = Interest { read: true, write: true };

fn take(flag: &AtomicBool) -> bool {
    flag.load(SeqCst) && flag.swap(false, SeqCst)
}

impl DriverState {
    pub fn new(poller: &Arc<Poller>, socket: Socket) -> Self {
        Self {
            key: poller.new_key(),
            poller: Arc::clone(poller),
            socket: Mutex::new(Some(socket)),
            driver: AtomicU8::new(Driver::Poller as u8),
            event: AtomicBool::new(false),
            work: AtomicBool::new(false),
            completion: AtomicBool::new(false),
        }
    }

    pub fn current(&self) -> Driver {
        [Driver::Poller, Driver::Worker, Driver::Caller, Driver::Nobody][usize::from(self.driver.load(Relaxed))]
    }

    pub fn socket(&self) -> Option<Socket> {
        lock(&self.socket).clone()
    }

    /// A turn that does all of the lane's work is starting. Returns whether its socket has been reported ready.
    pub fn begin_full_turn(&self) -> bool {
        take(&self.completion);
        take(&self.event)
    }

    pub fn take_work(&self) -> bool {
        take(&self.work)
    }

    /// Gives the lane to `to` if its present driver is `allowed`, and then watches its socket for `interest`.
    fn pass(&self, allowed: impl FnOnce(Driver) -> bool, to: Driver, interest: impl FnOnce() -> Interest) {
        if let Some(socket) = lock(&self.socket).as_ref().filter(|_| allowed(self.current())) {
            self.driver.store(to as u8, Relaxed);
            self.poller.rearm(self.key, socket, interest());
        }
    }

    /// A worker has received the lane's event. Returns whether that worker now drives it.
    pub fn take_for_worker(&self) -> bool {
        self.event.store(true, SeqCst);
        let _ordered = lock(&self.socket);
        self.driver.compare_exchange(Driver::Poller as u8, Driver::Worker as u8, Relaxed, Relaxed).is_ok()
    }

    /// Gives the lane to a caller. Its socket then reports only a hang-up.
    pub fn claim(&self) {
        if self.current() != Driver::Caller {
            self.pass(|_| true, Driver::Caller, Interest::default);
        }
    }

    /// Gives the lane to the poller, if `from` still drives it. With work waiting, it asks for room to write, which is
    /// usually there at once.
    pub fn sleep(&self, from: Driver, interest: Interest) {
        let with_work = || {
            if self.completion.load(SeqCst) {
                return BOTH_WAYS;
            }
            Interest { write: interest.write || self.work.load(SeqCst) || self.event.load(SeqCst), ..interest }
        };
        self.pass(|driver| driver == from, Driver::Poller, with_work);
    }

    /// Notes new work. Drive the lane next, or [`wake`](DriverState::wake) it.
    pub fn add_work(&self) {
        self.work.store(true, SeqCst);
    }

    /// Wakes a worker for the lane, unless a thread drives it already.
    pub fn wake(&self) {
        self.pass(|driver| driver == Driver::Poller, Driver::Poller, || BOTH_WAYS);
    }

    /// Makes sure that the lane looks at what it has posted.
    pub fn wake_for_completion(&self) {
        self.completion.store(true, SeqCst);
        self.wake();
    }

    pub fn close(&self) {
        if let Some(socket) = lock(&self.socket).take() {
            self.driver.store(Driver::Nobody as u8, Relaxed);
            self.poller.remove(self.key, &socket);
        }
    }
}
