//! A receiver's loop: it deals its chunks to whoever it should read from, and deals them again when that changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use polyrail::internal::thread_waker;
use polyrail::{Batch, ErrorKind, Peer};

use super::link::{Feed, Link, Location};
use super::membership::{Membership, Parent};
use crate::base::error::{Error, Result};
use crate::base::threads::{CHECK_INTERVAL, Check};
use crate::net::node::Node;

/// How long an upstream may be silent, beyond a few round trips, before another takes its place.
const SILENCE: Duration = Duration::from_millis(600);
const ROUND_TRIPS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Upstream {
    Source(usize),
    Member(u64),
}

pub enum Need {
    Read,
    /// It is here already, or is no longer wanted.
    Skip,
    /// It is not known yet. The job unparks the receiver when that changes.
    Later,
}

/// What the chunks are, and where they go.
pub trait Job {
    fn chunks(&self) -> u64;

    fn need(&self, chunk: u64) -> Need;

    /// Chunks from this one on have nowhere to land yet. The job unparks the receiver when it rises.
    fn room(&self) -> u64 {
        u64::MAX
    }

    /// The sources that have it.
    fn holders(&self, chunk: u64) -> &[usize];

    /// What an upstream that has to load it calls it.
    fn name(&self, chunk: u64) -> u64 {
        chunk
    }

    fn feed(&self, upstream: Upstream) -> Feed;

    /// Adds the chunk's ranges to a read.
    fn add(&self, batch: &mut Batch, chunk: u64, upstream: Upstream, location: Location) -> Result<()>;

    /// Every chunk before `end` has been read or skipped. Gives how many can be served, or why the job has failed.
    fn landed(&mut self, end: u64) -> Result<u64>;
}

/// What a receiver has done, whether or not it has succeeded.
#[derive(Default)]
pub struct Tally {
    /// Everyone that it has read from, by incarnation.
    pub peers: HashMap<u64, Peer>,
    pub has_written: bool,
    pub progressed_at: Option<Instant>,
}

#[derive(Clone)]
enum Health {
    Good,
    /// It is used only for chunks that no other source has.
    Silent,
    Failed(Error),
}

pub struct Receiver<'a, J> {
    node: &'a Arc<Node>,
    sources: &'a [Peer],
    /// `None` to read from the sources alone.
    membership: Option<&'a Membership>,
    job: &'a mut J,
    tally: &'a mut Tally,
    waker: Waker,
    parent: Parent,
    health: Vec<Health>,
    links: HashMap<Upstream, Link>,
    /// Links whose last reads are ending.
    retired: Vec<Link>,
    /// The first chunk that has never been dealt, and earlier ones that must be dealt again.
    next: u64,
    returned: BTreeSet<u64>,
    /// The first chunk that has not landed, and later ones that have.
    landed: u64,
    landed_early: BTreeSet<u64>,
    moved: u64,
    chain_moved: u64,
    /// When we last had progress, or no reason to expect any.
    waiting_since: Instant,
}

impl<'a, J: Job> Receiver<'a, J> {
    pub fn new(
        node: &'a Arc<Node>,
        sources: &'a [Peer],
        membership: Option<&'a Membership>,
        job: &'a mut J,
        tally: &'a mut Tally,
    ) -> Self {
        Self {
            node,
            sources,
            membership,
            job,
            tally,
            waker: thread_waker(),
            parent: if membership.is_some() { Parent::Undecided } else { Parent::Sources },
            health: vec![Health::Good; sources.len()],
            links: HashMap::new(),
            retired: Vec::new(),
            next: 0,
            returned: BTreeSet::new(),
            landed: 0,
            landed_early: BTreeSet::new(),
            moved: 0,
            chain_moved: 0,
            waiting_since: Instant::now(),
        }
    }

    /// Returns once the job has every chunk, or has failed. Either way nothing more is written.
    pub fn run(mut self, check: Check) -> Result<()> {
        let outcome = self.turn_until_done(check);
        // All are told to stop before any is waited for.
        self.links.values_mut().chain(&mut self.retired).for_each(|link| link.retire(true).for_each(drop));
        outcome
    }

    fn turn_until_done(&mut self, check: Check) -> Result<()> {
        let mut checked_at = Instant::now();
        loop {
            self.collect();
            let is_waiting = self.deal()?;
            while self.landed_early.remove(&self.landed) {
                self.landed += 1;
            }
            let done = self.job.landed(self.landed)?;
            let has_new_parent = self.follow_orders(done);
            if done == self.job.chunks() {
                return Ok(());
            }
            let pause = self.advance()?;
            self.check_progress(is_waiting)?;
            if checked_at.elapsed() >= CHECK_INTERVAL {
                checked_at = Instant::now();
                check()?;
            }
            if !has_new_parent {
                std::thread::park_timeout(pause);
            }
        }
    }

    fn silence(&self) -> Duration {
        SILENCE + ROUND_TRIPS * self.membership.map_or(Duration::ZERO, Membership::round_trip)
    }

    fn collect(&mut self) {
        let (silence, moved) = (self.silence(), self.moved);
        let mut ended = |chunk, was_read| {
            self.moved += u64::from(was_read);
            if was_read { &mut self.landed_early } else { &mut self.returned }.insert(chunk);
        };
        self.retired.retain_mut(|link| {
            if link.collect(self.node, &mut ended).is_err() || link.is_overdue(silence) {
                link.retire(true).for_each(drop);
            }
            !link.is_idle()
        });
        let mut failures = Vec::new();
        for (upstream, link) in &mut self.links {
            // A source that nobody can stand in for gets the whole timeout.
            let has_stand_in = match upstream {
                Upstream::Member(_) => true,
                Upstream::Source(source) => self.sources.len() > 1 && matches!(self.health[*source], Health::Good),
            };
            match link.collect(self.node, &mut ended) {
                Err(error) => failures.push((*upstream, Health::Failed(error))),
                Ok(()) if has_stand_in && link.seems_dead(silence) => failures.push((*upstream, Health::Silent)),
                Ok(()) => {}
            }
        }
        if self.moved > moved {
            self.waiting_since = Instant::now();
            self.tally.progressed_at = Some(self.waiting_since);
        }
        failures.into_iter().for_each(|(upstream, health)| self.give_up_on(upstream, health));
    }

    fn give_up_on(&mut self, upstream: Upstream, health: Health) {
        let Some(link) = self.links.get(&upstream) else { return };
        let error = if let Health::Failed(error) = &health { error.clone() } else { link.silence() };
        log::debug!("giving up on {upstream:?}: {error}");
        match upstream {
            Upstream::Member(member) => {
                self.membership.iter().for_each(|membership| membership.complain(member));
                self.parent = Parent::Undecided;
            }
            // A session that we left idle for long has been closed, and a new one will do.
            Upstream::Source(_) if error.kind() == ErrorKind::Stale && link.delivered > 0 => {}
            Upstream::Source(source) => self.health[source] = health,
        }
        self.retire(upstream, true);
    }

    fn retire(&mut self, upstream: Upstream, abandon: bool) {
        if let Some(mut link) = self.links.remove(&upstream) {
            self.returned.extend(link.retire(abandon));
            self.retired.push(link);
        }
    }

    /// Returns whether the parent has changed.
    fn follow_orders(&mut self, done: u64) -> bool {
        let Some(membership) = self.membership else { return false };
        let (parent, chain_moved) = membership.exchange(done, self.moved, &self.parent);
        let is_chain_moving = std::mem::replace(&mut self.chain_moved, chain_moved) != chain_moved;
        if is_chain_moving && self.parent != Parent::Sources {
            self.waiting_since = Instant::now();
        }
        let Some(parent) = parent else { return false };
        log::debug!("at chunk {done}, reading from {parent}");
        self.parent = parent;
        for upstream in self.links.keys().copied().collect::<Vec<_>>() {
            self.retire(upstream, false);
        }
        true
    }

    /// Deals chunks out in order. Returns whether one is left that only waits for an upstream.
    fn deal(&mut self) -> Result<bool> {
        loop {
            let chunk = self.returned.first().copied().unwrap_or(self.next);
            if chunk == self.job.chunks() {
                return Ok(false);
            }
            match self.job.need(chunk) {
                Need::Later => return Ok(false),
                Need::Skip => _ = self.landed_early.insert(chunk),
                Need::Read => {
                    let Some(link) = self.choose(chunk)?.and_then(|upstream| self.links.get_mut(&upstream)) else {
                        return Ok(chunk < self.job.room());
                    };
                    link.push(chunk, self.job.name(chunk));
                }
            }
            if self.returned.pop_first().is_none() {
                self.next += 1;
            }
        }
    }

    /// The least busy of the upstreams that have a chunk and would take it.
    fn choose(&mut self, chunk: u64) -> Result<Option<Upstream>> {
        let candidates = match &self.parent {
            Parent::Undecided => return Ok(None),
            Parent::Member(member, _) => vec![Upstream::Member(*member)],
            Parent::Sources => self.usable_holders(chunk)?,
        };
        if chunk >= self.job.room() && !matches!(candidates[..], [only] if self.may_load_ahead(only)) {
            return Ok(None);
        }
        for upstream in &candidates {
            if !self.links.contains_key(upstream) {
                let link = self.open(*upstream)?;
                self.links.insert(*upstream, link);
            }
        }
        let takers = candidates.into_iter().filter(|upstream| self.links[upstream].takes_more());
        Ok(takers.min_by_key(|upstream| self.links[upstream].pending()))
    }

    /// Whether an upstream may be given chunks that have no room yet. Only the sole one may: a link reads in the order that
    /// it was given, so a chunk that another gave back would wait behind these for ever. It must also have delivered,
    /// since a new link's session might expire unused.
    fn may_load_ahead(&self, upstream: Upstream) -> bool {
        let others = self.links.iter().filter(|(other, _)| **other != upstream).map(|(_, link)| link);
        self.links.get(&upstream).is_some_and(|link| link.delivered > 0)
            && others.chain(&self.retired).all(|link| link.pending() == 0)
    }

    fn usable_holders(&self, chunk: u64) -> Result<Vec<Upstream>> {
        let holders = self.job.holders(chunk);
        let rank = |source: &usize| match self.health[*source] {
            Health::Good => 0,
            Health::Silent => 1,
            Health::Failed(_) => 2,
        };
        let best = holders.iter().min_by_key(|source| rank(source)).expect("every chunk has a holder");
        if let Health::Failed(error) = &self.health[*best] {
            return Err(error.clone());
        }
        Ok(holders.iter().filter(|source| rank(source) == rank(best)).map(|source| Upstream::Source(*source)).collect())
    }

    fn open(&mut self, upstream: Upstream) -> Result<Link> {
        let (peer, patience) = match (upstream, &self.parent) {
            (Upstream::Source(source), _) => (self.sources[source].clone(), self.node.timeout),
            (Upstream::Member(_), Parent::Member(_, card)) => (self.node.engine.meet(card)?, self.silence() * 3 / 2),
            (Upstream::Member(_), _) => unreachable!("only the parent is chosen"),
        };
        self.tally.peers.entry(peer.incarnation()).or_insert_with(|| peer.clone());
        Link::new(self.node, peer, self.job.feed(upstream), patience, &self.waker)
    }

    /// Gives how long the loop may sleep.
    fn advance(&mut self) -> Result<Duration> {
        let (mut pause, room) = (CHECK_INTERVAL, self.job.room());
        let mut failures = Vec::new();
        for (upstream, link) in &mut self.links {
            match link.advance(room, self.node.timeout, |batch, chunk, at| self.job.add(batch, chunk, *upstream, at)) {
                Ok(wait) => pause = pause.min(wait),
                Err(error) if error.kind() == ErrorKind::Closed => return Err(error),
                Err(error) => failures.push((*upstream, error)),
            }
            self.tally.has_written |= link.is_reading();
        }
        for (upstream, error) in failures {
            self.give_up_on(upstream, Health::Failed(error));
            pause = Duration::ZERO;
        }
        Ok(pause)
    }

    fn check_progress(&mut self, is_waiting: bool) -> Result<()> {
        // A read has a timeout of its own, which sees progress within a chunk.
        let is_reading = self.links.values().chain(&self.retired).any(Link::is_reading);
        if is_reading || !(is_waiting || self.links.values().any(|link| link.awaits_upstream(self.job.room()))) {
            self.waiting_since = Instant::now();
        } else if self.waiting_since.elapsed() > self.node.timeout {
            let message = format!("nothing has come from {} for {:?}", self.parent, self.node.timeout);
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
