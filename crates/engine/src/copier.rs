//! Copies between an engine's own regions. They have threads of their own, so that a slow disk holds up no lane.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;

use polyrail_proto::initiator::{Cause, Output, TransferId};
use polyrail_proto::slice::{Range, Slice};
use polyrail_proto::wire::Rights;
use polyrail_proto::{RegionId, Time, limits};

use crate::memory::{Move, carry};
use crate::region::{check_local, stale};
use crate::shared::Shared;
use crate::sync::{SPIN, lock, spawn};
use crate::transfer::Completion;
use crate::{Effect, Error, ErrorKind, Region, RemoteRegion, Result};

/// What a thread takes at a time. A copy can be stopped, and others get a turn, only between two of these.
const CHUNK: u64 = 2 << 20;

impl Region {
    /// Names it as the remote end of a [copy](crate::Engine::copy), which needs no rights. A peer gains nothing by it.
    pub fn copy_descriptor(&self) -> RemoteRegion {
        let mut descriptor = self.memory.descriptor();
        descriptor.rights = if self.memory.backing.writable { Rights::ReadWrite } else { Rights::Read } as u32;
        RemoteRegion(descriptor)
    }
}

pub(crate) struct Copier {
    most_threads: usize,
    state: Mutex<State>,
    posted: Condvar,
}

#[derive(Default)]
struct State {
    copies: BTreeMap<TransferId, Job>,
    last_id: TransferId,
    last_served: TransferId,
    threads: Vec<JoinHandle<()>>,
    asleep: usize,
    closed: bool,
}

struct Job {
    completion: Arc<Completion>,
    writes: bool,
    rest: Slice,
    deadline: Time,
    /// Chunks that threads are copying.
    out: usize,
    started: bool,
    failure: Option<Error>,
}

impl Copier {
    pub fn new(threads: usize) -> Self {
        Self { most_threads: threads.clamp(2, 8), state: Mutex::default(), posted: Condvar::new() }
    }

    /// Starts a copy, after waiting for room if there is the limit of them.
    pub fn submit(
        &self,
        shared: &Arc<Shared>,
        writes: bool,
        rest: Slice,
        deadline: Time,
        completion: &Arc<Completion>,
    ) -> Result<TransferId> {
        let mut state = lock(&self.state);
        while state.copies.len() >= limits::MAX_ACTIVE_TRANSFERS {
            drop(state);
            if shared.now() >= deadline {
                return Err(Error::ended(&shared.name, &Cause::TimedOut, Effect::Untouched));
            }
            std::thread::sleep(SPIN);
            state = lock(&self.state);
        }
        shared.check_open()?;
        if let Some(memory) = completion.locals().find(|memory| memory.is_revoked()) {
            return Err(stale(memory));
        }
        self.rouse(shared, &mut state).map_err(|error| Error::system("start a thread", error))?;
        state.last_id += 1;
        let (id, completion) = (state.last_id, Arc::clone(completion));
        state.copies.insert(id, Job { completion, writes, rest, deadline, out: 0, started: false, failure: None });
        Ok(id)
    }

    /// Has one more thread look for work, if there can be one. It fails only if there is none at all.
    fn rouse(&self, shared: &Arc<Shared>, state: &mut State) -> std::io::Result<()> {
        if state.asleep > 0 {
            self.posted.notify_one();
        } else if state.threads.len() < self.most_threads && !state.closed {
            let shared = Arc::clone(shared);
            match spawn("polyrail-io", move || shared.copier.serve(&shared)) {
                Err(error) if state.threads.is_empty() => return Err(error),
                thread => state.threads.extend(thread),
            }
        }
        Ok(())
    }

    fn serve(&self, shared: &Arc<Shared>) {
        let mut state = lock(&self.state);
        while !state.closed {
            let Some((id, writes, chunk)) = state.take_chunk(shared) else {
                state.asleep += 1;
                state = self.posted.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.asleep -= 1;
                continue;
            };
            if state.next_waiting().is_some() {
                _ = self.rouse(shared, &mut state);
            }
            drop(state);
            let copied = chunk.map_or(Ok(()), |chunk| copy_chunk(shared, writes, &chunk));
            self.update(shared, id, |job| {
                job.out -= 1;
                job.failure = job.failure.take().or(copied.err());
            });
            state = lock(&self.state);
        }
    }

    /// Changes a copy, and ends it if nothing is left to do.
    fn update(&self, shared: &Shared, id: TransferId, change: impl FnOnce(&mut Job)) {
        let mut state = lock(&self.state);
        let Some(job) = state.copies.get_mut(&id) else { return };
        change(job);
        let is_over = job.out == 0 && (job.failure.is_some() || job.rest.bytes() == 0);
        let ended = is_over.then(|| state.copies.remove(&id)).flatten();
        drop(state);
        if let Some(Job { completion, failure, started, writes, .. }) = ended {
            let effect = if started && writes { Effect::Partial } else { Effect::Untouched };
            completion.end(failure.map_or(Ok(Output::default()), |error| Err(error.with(effect))), shared.now());
        }
    }

    /// Lets no more of a copy begin. One that was nearly done still succeeds.
    pub fn stop(&self, shared: &Shared, id: TransferId, cause: &Cause) {
        self.update(shared, id, |job| job.stop(shared, cause));
    }

    /// Stops the copies that use a region as their local end, and returns them.
    pub fn stop_users_of(&self, shared: &Shared, region: RegionId) -> Vec<Arc<Completion>> {
        self.stop_all(shared, &Cause::Deregistered(region), |completion| completion.uses(region))
    }

    fn stop_all(&self, shared: &Shared, cause: &Cause, which: impl Fn(&Completion) -> bool) -> Vec<Arc<Completion>> {
        let state = lock(&self.state);
        let chosen = state.copies.iter().filter(|(_, job)| which(&job.completion));
        let (ids, completions): (Vec<_>, _) = chosen.map(|(id, job)| (*id, Arc::clone(&job.completion))).unzip();
        drop(state);
        ids.into_iter().for_each(|id| self.stop(shared, id, cause));
        completions
    }

    /// Ends every copy and stops the threads. The engine must be marked as closed.
    pub fn close(&self, shared: &Shared) {
        let threads = {
            let mut state = lock(&self.state);
            state.closed = true;
            std::mem::take(&mut state.threads)
        };
        self.posted.notify_all();
        self.stop_all(shared, &Cause::Closed, |_| true);
        for thread in threads.into_iter().filter(|thread| thread.thread().id() != std::thread::current().id()) {
            _ = thread.join();
        }
    }
}

impl State {
    /// Copies take turns, so that a short one does not wait for a long one.
    fn next_waiting(&self) -> Option<TransferId> {
        let mut turns = self.copies.range(self.last_served + 1..).chain(self.copies.range(..=self.last_served));
        turns.find(|(_, job)| job.out == 0 || (job.failure.is_none() && job.rest.bytes() > 0)).map(|(id, _)| *id)
    }

    /// The next copy's next chunk, or none if it is only to be ended.
    fn take_chunk(&mut self, shared: &Shared) -> Option<(TransferId, bool, Option<Slice>)> {
        self.last_served = self.next_waiting()?;
        let job = self.copies.get_mut(&self.last_served)?;
        if shared.now() >= job.deadline {
            job.stop(shared, &Cause::TimedOut);
        }
        let chunk = job.failure.is_none().then(|| job.rest.split_front(CHUNK));
        (job.out, job.started) = (job.out + 1, job.started || chunk.is_some());
        Some((self.last_served, job.writes, chunk))
    }
}

impl Job {
    fn stop(&mut self, shared: &Shared, cause: &Cause) {
        if self.failure.is_none() && self.rest.bytes() > 0 {
            self.failure = Some(Error::ended(&shared.name, cause, Effect::Untouched));
        }
    }
}

fn copy_chunk(shared: &Shared, writes: bool, chunk: &Slice) -> Result<()> {
    let (ranges, mut moves): (Vec<Range>, _) = (chunk.ranges().collect(), Vec::new());
    for run in ranges.chunk_by(|a, b| (a.local_region, a.region) == (b.local_region, b.region)) {
        let refused = |id| move |status| Error::ended(&shared.name, &Cause::Refused(status, id), Effect::Untouched);
        let [local, far] = [run[0].local_region, run[0].region].map(|id| shared.table.get(id).map_err(refused(id)));
        let (local, far) = (local?, far?);
        moves.clear();
        for range in run {
            let ends = [range.local as usize, check_local(&far, range.offset, range.len, writes)? as usize];
            moves.push(Move {
                to: ends[usize::from(writes)],
                from: ends[usize::from(!writes)],
                len: range.len as usize,
            });
        }
        let (to, from) = if writes { (&far, &local) } else { (&local, &far) };
        let _pins = (to.pin().ok_or_else(|| stale(to))?, from.pin().ok_or_else(|| stale(from))?);
        // SAFETY: both ends have been checked against their regions, which are pinned and covered by no reference.
        unsafe { carry(to.backing.medium, from.backing.medium, &moves) }.map_err(|error| {
            Error::new(ErrorKind::Fault, format!("cannot copy from region {} to region {}: {error}", from.id, to.id))
        })?;
    }
    Ok(())
}
