//! Locks that outlive a panic, threads, and ways to wait.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

/// How long a thread keeps polling after its last progress. Waking a sleeper costs about a third of this.
pub(crate) const SPIN: Duration = Duration::from_micros(100);

/// Polls that come to nothing. Each yields the core, since the thread that it waits for may need it, except within a
/// moment of the last progress or yield: a reply from another core comes sooner than the system call would return.
pub(crate) struct Spin {
    progressed_at: Duration,
    yielded_at: Duration,
    /// Its last yield went to a thread that computes, so each further one would cost a time slice too.
    pub lost_core: bool,
}

thread_local! {
    /// The moment grows while nobody takes this thread's yields, since each then only delays the next poll.
    static MOMENT: Cell<Duration> = const { Cell::new(Spin::SHORTEST_MOMENT) };
}

impl Spin {
    const SHORTEST_MOMENT: Duration = Duration::from_nanos(1200);
    const LONGEST_MOMENT: Duration = Duration::from_micros(8);
    /// A yield that is shorter than this ran no other thread.
    const UNTAKEN: Duration = Duration::from_micros(3);
    const TIME_SLICE: Duration = Duration::from_micros(700);
    /// A library may move a lane's whole window, which holds some 4 ms, within one call.
    const WINDOWS: Duration = Duration::from_millis(12);

    pub fn new(now: Duration) -> Self {
        Self { progressed_at: now, yielded_at: now, lost_core: false }
    }

    /// Notes how a poll went.
    pub fn turn(&mut self, progress: bool, now: Duration) {
        if progress {
            *self = Self::new(now);
        } else if now >= self.yielded_at + MOMENT.get() {
            let yielding = Instant::now();
            std::thread::yield_now();
            let took = yielding.elapsed();
            (self.yielded_at, self.lost_core) = (now, took >= Self::TIME_SLICE);
            MOMENT.set(Self::next_moment(MOMENT.get(), took));
        }
    }

    fn next_moment(moment: Duration, yield_took: Duration) -> Duration {
        if yield_took < Self::UNTAKEN { (moment + moment / 8).min(Self::LONGEST_MOMENT) } else { Self::SHORTEST_MOMENT }
    }

    /// Whether it is time to sleep instead.
    pub fn is_over(&self, now: Duration) -> bool {
        now >= self.progressed_at + SPIN
    }

    /// The same for one that may be `awaiting` bulk, which shows no progress until it has all come.
    pub fn is_over_unless(&self, now: Duration, awaiting: impl FnOnce() -> bool) -> bool {
        self.is_over(now) && (now >= self.progressed_at + Self::WINDOWS || self.lost_core || !awaiting())
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

pub(crate) fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for something that another thread is about to finish, such as one copy.
pub(crate) fn wait_until(mut done: impl FnMut() -> bool) {
    for round in 0u64.. {
        match round {
            _ if done() => return,
            ..1000 => std::thread::yield_now(),
            _ => std::thread::sleep(SPIN),
        }
    }
}

/// Starts a thread that takes no signals, so that they reach the application's threads.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> std::io::Result<std::thread::JoinHandle<()>> {
    without_signals(|| std::thread::Builder::new().name(name.to_owned()).spawn(run))
}

/// Holds back every signal but a fault's while `run` runs. Threads that it starts inherit that.
pub fn without_signals<T>(run: impl FnOnce() -> T) -> T {
    // SAFETY: a zeroed set is valid, and the calls only change this thread's mask, which is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::sigdelset(&mut all, libc::SIGSEGV);
        libc::sigdelset(&mut all, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let value = run();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        value
    }
}

/// The tasks and threads that wait for one thing.
#[derive(Debug, Default)]
pub(crate) struct Wakers(Vec<Waker>);

impl Wakers {
    pub fn add(&mut self, waker: &Waker) {
        if !self.0.iter().any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    pub fn wake(self) {
        self.0.into_iter().for_each(Waker::wake);
    }
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Sleeps until `ready` gives a value or `give_up` passes. `ready` must arrange for its waker to be woken.
pub(crate) fn sleep_until<T>(give_up: Option<Instant>, mut ready: impl FnMut(&Waker) -> Option<T>) -> Option<T> {
    thread_local!(static WAKER: Waker = new_waker());
    fn new_waker() -> Waker {
        Arc::new(Unpark(std::thread::current())).into()
    }
    // A handle may be dropped, and so wait, while its thread's locals are being destroyed.
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| new_waker());
    loop {
        if let Some(value) = ready(&waker) {
            return Some(value);
        }
        match give_up {
            Some(at) => std::thread::park_timeout(at.checked_duration_since(Instant::now())?),
            None => std::thread::park(),
        }
    }
}
