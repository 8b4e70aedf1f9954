//! What batches of puts and of gets share: rounds, and trying again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::base::limits::MAX_KEY_BYTES;
use crate::net::context::Context;
use crate::{Error, ErrorKind, Result};

/// The most keys in one request.
pub const ROUND_KEYS: usize = 2048;

pub fn check_key(key: &str) -> Result<()> {
    if key.len() <= MAX_KEY_BYTES {
        return Ok(());
    }
    let (start, len) = (&key[..key.floor_char_boundary(32)], key.len());
    Err(Error::invalid(format!("the key that begins {start:?} has {len} bytes, over the limit of {MAX_KEY_BYTES}")))
}

/// The items of a batch that have no result yet, each with its index.
pub struct Batch<'c, I, T> {
    context: &'c Context,
    pub todo: VecDeque<(usize, I)>,
    results: Vec<Option<Result<T>>>,
    /// It moves on whenever an item ends.
    pub deadline: Instant,
    /// How many rounds in a row have ended nothing.
    pub attempt: u32,
    advanced: bool,
}

impl<'c, I, T> Batch<'c, I, T> {
    pub fn new(context: &'c Context, items: impl IntoIterator<Item = I>, key: impl Fn(&I) -> &str) -> Self {
        let (mut todo, mut results) = (VecDeque::new(), Vec::new());
        for (index, item) in items.into_iter().enumerate() {
            let checked = check_key(key(&item));
            todo.extend(checked.is_ok().then_some((index, item)));
            results.push(checked.err().map(Err));
        }
        Self { context, todo, results, deadline: context.deadline(), attempt: 0, advanced: false }
    }

    pub fn end(&mut self, index: usize, result: Result<T>) {
        self.results[index] = Some(result);
        self.advanced = true;
    }

    /// Takes back the items of a round that have not ended. They go first.
    pub fn take_back(&mut self, round: Vec<(usize, I)>) {
        let unended = round.into_iter().rev().filter(|(index, _)| self.results[*index].is_none());
        unended.for_each(|item| self.todo.push_front(item));
    }

    /// Runs rounds until every item has ended. An error ends all that are left. `obstacle` words a timeout.
    pub fn run(mut self, obstacle: &str, mut round: impl FnMut(&mut Self) -> Result<()>) -> Vec<Result<T>> {
        let mut failure = Error::closed();
        while !self.todo.is_empty() {
            if let Err(error) = self.context.check_open().and_then(|()| round(&mut self)) {
                failure = error;
                break;
            } else if self.todo.is_empty() {
                break;
            } else if std::mem::take(&mut self.advanced) {
                self.deadline = self.context.deadline();
                self.attempt = 0;
            } else if Instant::now() >= self.deadline {
                failure = Error::new(ErrorKind::TimedOut, format!("for {:?}, {obstacle}", self.context.timeout));
                break;
            } else {
                // The first retries are for races that are already over.
                std::thread::sleep(Duration::from_micros(50) * ((1 << self.attempt.min(10)) - 1));
                self.attempt += 1;
            }
        }
        self.results.into_iter().map(|result| result.unwrap_or_else(|| Err(failure.clone()))).collect()
    }
}
