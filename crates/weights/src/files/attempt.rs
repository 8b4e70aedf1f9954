//! One attempt at pulling some files from one incarnation of a server: its threads, and its chunks as a relay's job.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc};

use polyrail::internal::lock;
use polyrail::{Batch, ErrorKind, Peer};

use super::manifest::Entry;
use super::observer::Observer;
use super::sessions::{MOST_SLOTS, Sessions};
use super::stages::{self, Slots};
use super::survey::{Leftovers, survey, watch};
use super::wanted::Wanted;
use crate::base::CHUNK_BYTES;
use crate::base::error::{Result, ensure, shown};
use crate::base::ids::{fingerprint_of, random};
use crate::base::threads::{Check, StopOnDrop, spawn, spawn_in};
use crate::net::call::wait;
use crate::net::node::Node;
use crate::relay::link::{Feed, Location};
use crate::relay::membership::Membership;
use crate::relay::receive::{Job, Need, Receiver, Tally, Upstream};

const FEWEST_SLOTS: u64 = 32;
/// A long path gets enough slots for this many bytes a second, if there can be so many.
const FASTEST: f64 = 2e9;
/// A sync waits for the disk, which can do several at once.
const FINISHERS: usize = 8;

/// What one or more servers offer.
pub struct Offered {
    /// The first gives the digests, and the others have the same files.
    pub servers: Vec<Peer>,
    pub entries: Arc<[Entry]>,
    pub fingerprint: u64,
}

pub struct Attempt<'a> {
    pub node: &'a Arc<Node>,
    pub offered: &'a Offered,
    pub wanted: &'a Arc<Wanted>,
    /// Otherwise it reads from the first server alone.
    pub trusts_others: bool,
    pub observer: &'a dyn Observer,
}

impl Attempt<'_> {
    /// Each item then says what became of it, even after an error.
    pub fn run(&self, leftovers: Leftovers, tally: &mut Tally) -> Result<()> {
        let (node, wanted, server) = (self.node, &**self.wanted, &self.offered.servers[0]);
        if wanted.items.is_empty() {
            return Ok(());
        }
        let total = wanted.items.iter().map(|item| wanted.entry(item).bytes()).sum();
        let check: Check = &mut || {
            self.observer.progress(wanted.bytes_done.load(Ordering::Relaxed), total);
            self.observer.check()
        };
        let ping = server.ping()?;
        wait(&ping, check)?;
        let count = (2.0 * FASTEST * ping.elapsed().as_secs_f64()) as u64 / CHUNK_BYTES as u64;
        let slots =
            &Slots::new(&node.engine, count.clamp(FEWEST_SLOTS, MOST_SLOTS.into()).min(wanted.layout.chunks()))?;

        let (whole, finishing) = mpsc::sync_channel(FINISHERS);
        let finishing = &Mutex::new(finishing);
        let outcome = std::thread::scope(|scope| {
            let _stop = StopOnDrop(wanted.stop.clone());
            let watching = (Arc::clone(node), server.clone(), Arc::clone(self.wanted));
            spawn("polyrail-watch", move || watch(&watching.0, &watching.1, &watching.2))?;
            spawn_in(scope, "polyrail-survey", move || wanted.note(survey(node, server, wanted, leftovers)))?;
            for _ in 0..FINISHERS.min(wanted.items.len()) {
                spawn_in(scope, "polyrail-sync", move || stages::finish(wanted, finishing))?;
            }
            spawn_in(scope, "polyrail-hash", move || wanted.note(stages::hash(wanted, slots)))?;
            spawn_in(scope, "polyrail-write", move || wanted.note(stages::write(wanted, slots, whole)))?;
            let received = self.receive(slots, tally, check);
            [&wanted.landed, &wanted.hashed, &wanted.written].iter().for_each(|stage| stage.close());
            received
        });
        // The watching thread may keep the items for a moment, but must not keep their files locked.
        wanted.items.iter().for_each(|item| drop(lock(&item.resumed_file).take()));
        wanted.failure().and(outcome).map_err(|error| match wanted.current() {
            Some(item) if !matches!(error.kind(), ErrorKind::System | ErrorKind::Cancelled) => {
                error.about(format!("cannot pull {}", shown(&wanted.entry(item).path)))
            }
            _ => error,
        })
    }

    fn receive(&self, slots: &Slots, tally: &mut Tally, check: Check) -> Result<()> {
        let Attempt { node, offered, wanted, .. } = *self;
        let servers = &offered.servers[..if self.trusts_others { offered.servers.len() } else { 1 }];
        let holders = (0..servers.len()).collect();
        let mut job = Pulling { wanted, slots, holders, fingerprint: offered.fingerprint };
        if !self.trusts_others {
            return Receiver::new(node, servers, None, &mut job, tally).run(check);
        }
        let (member, chain) = (random() | 1, fingerprint_of(&(offered.fingerprint, wanted.ids())));
        let _relay = Sessions::start(node, Arc::clone(wanted), member);
        let membership = Membership::join(node, servers, chain, job.chunks(), member)?;
        Receiver::new(node, servers, Some(&membership), &mut job, tally).run(check)?;
        membership.stay_for_children(check)
    }
}

struct Pulling<'a> {
    wanted: &'a Wanted,
    slots: &'a Slots,
    holders: Vec<usize>,
    fingerprint: u64,
}

impl Job for Pulling<'_> {
    fn chunks(&self) -> u64 {
        self.wanted.layout.chunks()
    }

    fn need(&self, chunk: u64) -> Need {
        let pieces = || self.wanted.pieces(chunk);
        // The survey goes in order.
        if pieces().last().is_some_and(|(item, _)| item.finding.get().is_none()) {
            Need::Later
        } else if !pieces().any(|(item, piece)| item.lacks(&piece) && !piece.bytes.is_empty()) {
            Need::Skip
        } else {
            Need::Read
        }
    }

    fn room(&self) -> u64 {
        self.slots.room(self.wanted.written.get())
    }

    fn holders(&self, _chunk: u64) -> &[usize] {
        &self.holders
    }

    fn name(&self, chunk: u64) -> u64 {
        self.wanted.layout.name(chunk)
    }

    fn feed(&self, upstream: Upstream) -> Feed {
        let feed = if let Upstream::Member(member) = upstream { member } else { self.fingerprint };
        Feed::Open { feed, slots: self.slots.count as u32 }
    }

    fn add(&self, batch: &mut Batch, chunk: u64, _upstream: Upstream, location: Location) -> Result<()> {
        ensure!(location.regions.len() == 1, "the peer has opened no slots");
        for (_, piece) in self.wanted.pieces(chunk).filter(|(item, piece)| item.lacks(piece)) {
            let (to, from) = (self.slots.offset(chunk) + piece.bytes.start, location.offset + piece.bytes.start as u64);
            batch.push(&self.slots.region, to, &location.regions[0], from, piece.bytes.len())?;
        }
        Ok(())
    }

    fn landed(&mut self, end: u64) -> Result<u64> {
        self.wanted.landed.set(end);
        self.wanted.failure().map(|()| self.wanted.written.get())
    }
}
