//! Locks that outlive a panic, threads, and ways to wait.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::task::{Wake, Waker};
use std::time::Instant;

use super::spin::{SPIN, Spin};

/// Takes a lock, even one whose last holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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
    if !Spin::until(&mut done) {
        while !done() {
            std::thread::sleep(SPIN / 2);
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

/// Unparks the calling thread.
pub fn thread_waker() -> Waker {
    Arc::new(Unpark(std::thread::current())).into()
}

/// Sleeps until `ready` gives a value or `give_up` passes. `ready` must arrange for its waker to be woken.
pub fn sleep_until<T>(give_up: Option<Instant>, mut ready: impl FnMut(&Waker) -> Option<T>) -> Option<T> {
    thread_local!(static WAKER: Waker = thread_waker());
    // A handle may be dropped, and so wait, while its thread's locals are being destroyed.
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| thread_waker());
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
