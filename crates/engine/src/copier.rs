//! Copies between an engine's own regions. They have threads of their own, so that a slow disk holds up no lane.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use polyrail_proto::initiator::{Cause, Output, TransferId};
use polyrail_proto::slice::{Range, Slice};
use polyrail_proto::wire::Rights;
use polyrail_proto::{RegionId, Time, limits};

use crate::memory::file::Inode;
use crate::memory::{Move, carry};
use crate::region::{check_local, stale};
use crate::shared::Shared;
use crate::spin::SPIN;
use crate::sync::{lock, spawn};
use crate::transfer::Completion;
use crate::{Effect, Error, ErrorKind, Region, RemoteRegion, Result};

/// What a thread takes at a time. A copy can be stopped, and others get a turn, only between two of these.
const CHUNK: u64 = 2 << 20;
/// A write shorter than this spends most of its time outside its file's lock, so a second writer helps.
const LONG_WRITE: u64 = 32 << 10;
/// How many copies are looked at for one that can go on. Thousands may be waiting for one file.
const LOOK_AHEAD: usize = 64;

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
    /// Changes when there may be work, so that a spinning thread need not take the lock. Zero before the first copy.
    news: AtomicU64,
}

#[derive(Default)]
struct State {
    copies: BTreeMap<TransferId, Job>,
    last_id: TransferId,
    last_served: TransferId,
    threads: Vec<JoinHandle<()>>,
    spinning: usize,
    asleep: usize,
    /// The files that are being written. Each takes one writer at a time, and a second would only spin on its lock.
    writing: Vec<Inode>,
    closed: bool,
}

struct Job {
    completion: Arc<Completion>,
    writes: bool,
    rest: Slice,
    /// The file that its next chunk begins by writing to, if that takes one writer at a time.
    next_file: Option<Inode>,
    deadline: Time,
    /// Chunks that threads are copying.
    out: usize,
    started: bool,
    failure: Option<Error>,
}

/// A turn at a copy. It has no bytes if the copy is only to be ended.
struct Turn {
    writes: bool,
    chunk: Option<Slice>,
    file: Option<Inode>,
}

impl Copier {
    pub fn new(threads: usize) -> Self {
        Self { most_threads: threads.clamp(2, 8), state: Mutex::default(), posted: Condvar::new(), news: 0.into() }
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
        // Before the look at its regions, so that whoever revokes one later also looks for this copy.
        self.news.fetch_add(1, SeqCst);
        shared.check_open()?;
        if let Some(memory) = completion.locals.revoked() {
            return Err(stale(memory));
        }
        self.rouse(shared, &mut state).map_err(|error| Error::system("start a thread", error))?;
        state.last_id += 1;
        let (id, completion) = (state.last_id, Arc::clone(completion));
        let next_file = first_file(shared, writes, &rest);
        let job = Job { completion, writes, rest, next_file, deadline, out: 0, started: false, failure: None };
        state.copies.insert(id, job);
        Ok(id)
    }

    /// Has one more thread look for work, if there can be one. It fails only if there is none at all.
    fn rouse(&self, shared: &Arc<Shared>, state: &mut State) -> std::io::Result<()> {
        if state.spinning > 0 {
            self.news.fetch_add(1, Relaxed);
        } else if state.asleep > 0 {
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
        let (mut state, mut has_spun) = (lock(&self.state), false);
        while !state.closed {
            if let Some(id) = state.next_waiting() {
                (state, has_spun) = (self.take_turn(shared, state, id), false);
            } else if !std::mem::replace(&mut has_spun, true) {
                state = self.spin(shared, state);
            } else {
                state.asleep += 1;
                state = self.posted.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.asleep -= 1;
            }
        }
    }

    /// Waits a moment for more work, since the end of one copy is often what starts the next.
    fn spin<'a>(&'a self, shared: &Shared, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let (seen, until) = (self.news.load(Relaxed), shared.now() + SPIN);
        state.spinning += 1;
        drop(state);
        while self.news.load(Relaxed) == seen && shared.now() < until {
            std::thread::yield_now();
        }
        let mut state = lock(&self.state);
        state.spinning -= 1;
        state
    }

    /// Works at a copy on the thread that waits for it, for as long as it is that copy's turn.
    pub fn help(&self, shared: &Arc<Shared>, id: TransferId) {
        let mut state = lock(&self.state);
        while let Some(next) = state.next_waiting() {
            if next != id {
                _ = self.rouse(shared, &mut state);
                return;
            }
            state = self.take_turn(shared, state, id);
        }
    }

    fn take_turn<'a>(
        &'a self,
        shared: &Arc<Shared>,
        mut state: MutexGuard<'a, State>,
        id: TransferId,
    ) -> MutexGuard<'a, State> {
        let Some(Turn { writes, chunk, file }) = state.begin_turn(shared, id) else { return state };
        if state.next_waiting().is_some() {
            _ = self.rouse(shared, &mut state);
        }
        drop(state);
        let copied = chunk.map_or(Ok(()), |chunk| copy_chunk(shared, writes, &chunk));
        self.update(shared, id, |job, writing| {
            writing.retain(|other| Some(*other) != file);
            job.out -= 1;
            job.failure = job.failure.take().or(copied.err());
        });
        lock(&self.state)
    }

    /// Changes a copy, and ends it if nothing is left to do.
    fn update(&self, shared: &Shared, id: TransferId, change: impl FnOnce(&mut Job, &mut Vec<Inode>)) {
        let mut state = lock(&self.state);
        let State { copies, writing, .. } = &mut *state;
        let Some(job) = copies.get_mut(&id) else { return };
        change(job, writing);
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
        self.update(shared, id, |job, _| job.stop(shared, cause));
    }

    /// Stops the copies that use a region as their local end, and returns them.
    pub fn stop_users_of(&self, shared: &Shared, region: RegionId) -> Vec<Arc<Completion>> {
        if self.news.load(SeqCst) == 0 {
            return Vec::new();
        }
        self.stop_all(shared, &Cause::Deregistered(region), |completion| completion.locals.contains(region))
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
        let turns = self.copies.range(self.last_served + 1..).chain(self.copies.range(..=self.last_served));
        let waiting = turns.filter(|(_, job)| job.out == 0 || (job.failure.is_none() && job.rest.bytes() > 0));
        let is_free = |job: &Job| job.next_file.is_none_or(|file| !self.writing.contains(&file));
        waiting.take(LOOK_AHEAD).find(|(_, job)| is_free(job)).map(|(id, _)| *id)
    }

    fn begin_turn(&mut self, shared: &Shared, id: TransferId) -> Option<Turn> {
        self.last_served = id;
        let job = self.copies.get_mut(&id)?;
        if shared.now() >= job.deadline {
            job.stop(shared, &Cause::TimedOut);
        }
        let chunk = job.failure.is_none().then(|| job.rest.split_front(CHUNK));
        let file = std::mem::replace(&mut job.next_file, first_file(shared, job.writes, &job.rest));
        self.writing.extend(file);
        (job.out, job.started) = (job.out + 1, job.started || chunk.is_some());
        Some(Turn { writes: job.writes, chunk, file })
    }
}

impl Job {
    fn stop(&mut self, shared: &Shared, cause: &Cause) {
        if self.failure.is_none() && self.rest.bytes() > 0 {
            self.failure = Some(Error::ended(&shared.name, cause, Effect::Untouched));
        }
    }
}

/// The file that these ranges begin by writing to from host memory, if it takes one writer at a time. From another
/// medium a second writer has something to do meanwhile.
fn first_file(shared: &Shared, writes: bool, ranges: &Slice) -> Option<Inode> {
    let Range { local_region, region, .. } = ranges.ranges().next().filter(|range| range.len >= LONG_WRITE)?;
    let (to, from) = if writes { (region, local_region) } else { (local_region, region) };
    let inode = shared.table.get(to).ok()?.backing.locked_inode?;
    shared.table.get(from).ok()?.backing.medium.is_host().then_some(inode)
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
