//! The notifications that peers have sent us.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use polyrail_proto::handshake::Admitted;
use polyrail_proto::limits::{MAX_QUEUED_NOTIFICATION_BYTES, MAX_QUEUED_NOTIFICATIONS};

use crate::base::error::{Error, Result};
use crate::base::sync::{Wakers, lock};

/// A message from a peer, alone or after a transfer's data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The sending engine's name, as it gave it.
    pub sender: String,
    /// The sending engine's incarnation.
    pub incarnation: u64,
    /// The message.
    pub message: Vec<u8>,
}

type Handler = Box<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Inbox {
    /// Takes the place of the queue.
    pub handler: OnceLock<Handler>,
    queue: Mutex<Queue>,
    /// Lets a poll of an empty inbox skip the lock.
    has_news: AtomicBool,
}

#[derive(Debug, Default)]
struct Queue {
    notifications: VecDeque<Notification>,
    bytes: usize,
    wakers: Wakers,
    closed: bool,
}

impl Inbox {
    /// Queues a notification, unless the inbox is full. Call [`Inbox::wake`] once no lock is held.
    pub fn push(&self, from: &Admitted, message: &[u8]) -> bool {
        if let Some(handler) = self.handler.get() {
            handler(message);
            return true;
        }
        let mut queue = lock(&self.queue);
        let bytes = queue.bytes + message.len();
        if queue.notifications.len() >= MAX_QUEUED_NOTIFICATIONS || bytes > MAX_QUEUED_NOTIFICATION_BYTES {
            return false;
        }
        queue.bytes = bytes;
        let (sender, incarnation, message) = (from.name.clone(), from.incarnation, message.to_vec());
        queue.notifications.push_back(Notification { sender, incarnation, message });
        self.has_news.store(true, Release);
        true
    }

    pub fn wake(&self) {
        let wakers = std::mem::take(&mut lock(&self.queue).wakers);
        wakers.wake();
    }

    /// Takes the oldest notification. If there is none, `waker` is woken by the next.
    /// What arrived before the engine closed can still be taken.
    pub fn take(&self, waker: Option<&Waker>) -> Result<Option<Notification>> {
        if waker.is_none() && !self.has_news.load(Acquire) {
            return Ok(None);
        }
        let mut queue = lock(&self.queue);
        let taken = queue.notifications.pop_front();
        self.has_news.store(queue.closed || !queue.notifications.is_empty(), Release);
        match (&taken, waker) {
            (Some(notification), _) => queue.bytes -= notification.message.len(),
            (None, _) if queue.closed => return Err(Error::closed()),
            (None, Some(waker)) => queue.wakers.add(waker),
            (None, None) => {}
        }
        Ok(taken)
    }

    pub fn close(&self) {
        let mut queue = lock(&self.queue);
        queue.closed = true;
        self.has_news.store(true, Release);
        drop(queue);
        self.wake();
    }
}
