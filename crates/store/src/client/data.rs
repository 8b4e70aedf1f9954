//! Moving objects' bytes: one transfer for each holder, however many objects it has.

use std::ops::Range;
use std::time::{Duration, Instant};

use polyrail::{Batch, Effect, ErrorKind as EngineError, Region, Transfer};

use super::Context;
use super::buffers::{Buffers, Scratch};
use super::journal::Journal;
use super::sites::{Site, Sites, Trouble};
use crate::wire::Piece;
use crate::{Error, ErrorKind, Result};

/// How long a transfer runs before its holder is asked for a sign of life.
const GLANCE: Duration = Duration::from_millis(50);
/// How long the holder has to give one, at the first attempt. Giving up on a write costs more.
const READ_PATIENCE: Duration = Duration::from_millis(400);
const WRITE_PATIENCE: Duration = Duration::from_secs(1);
const STAMP: usize = size_of::<u32>();

/// Spans of local memory, and the pieces that they are read from: those of one replica.
pub struct Read<'p> {
    pub pieces: &'p [Piece],
    pub spans: Range<usize>,
}

/// Spans of local memory, and the pieces that they are written to: those of every replica.
pub type Write<'p> = Read<'p>;

/// Why an object's bytes did not all move.
#[derive(Clone, Default)]
pub struct Setback {
    /// Trying again would not help.
    pub fatal: Option<Error>,
    /// Its bytes may still land at a holder.
    pub restless: bool,
}

pub type Outcome = std::result::Result<(), Setback>;

fn fatal(error: Error) -> Outcome {
    Err(Setback { fatal: Some(error), restless: false })
}

/// One holder's share of a round.
struct Leg<'s> {
    site: &'s Site,
    batch: Batch,
    /// The objects in it, by index.
    objects: Vec<usize>,
}

struct Legs<'s> {
    legs: Vec<Leg<'s>>,
    new_batch: fn() -> Batch,
}

impl<'s> Legs<'s> {
    fn new(new_batch: fn() -> Batch) -> Self {
        Self { legs: Vec::new(), new_batch }
    }

    fn batch(&mut self, site: &'s Site, object: usize) -> &mut Batch {
        let known = self.legs.iter().rposition(|leg| leg.site.peer.incarnation() == site.peer.incarnation());
        let index = known.unwrap_or_else(|| {
            self.legs.push(Leg { site, batch: (self.new_batch)(), objects: Vec::new() });
            self.legs.len() - 1
        });
        let leg = &mut self.legs[index];
        leg.objects.extend((leg.objects.last() != Some(&object)).then_some(object));
        &mut leg.batch
    }

    /// Runs them all to their end, and notes who failed. `meanwhile` is called now and then.
    fn run(mut self, round: &mut Round, mut meanwhile: impl FnMut()) {
        let mut flights = Vec::with_capacity(self.legs.len());
        for leg in &mut self.legs {
            leg.batch.set_idle_timeout(round.timeout);
            flights.push((leg.site.peer.submit(&leg.batch), None));
        }
        for (index, leg) in self.legs.iter().enumerate() {
            let ended = loop {
                match flights[index].0.as_ref().map_or_else(|error| Some(Err(error.clone())), |it| it.wait_for(GLANCE))
                {
                    Some(ended) => break ended,
                    None => meanwhile(),
                }
                for ((transfer, ping), leg) in flights.iter_mut().zip(&self.legs).skip(index) {
                    transfer.iter().for_each(|transfer| watch(transfer, ping, leg.site, round.patience));
                }
            };
            let worked_before = leg.site.works.replace(ended.is_ok());
            match ended {
                Ok(()) if worked_before => {}
                Ok(()) => round.journal.holder_answered(&leg.site.told.holder),
                Err(error) => round.fail(leg, error),
            }
        }
    }
}

/// Keeps a ping going beside a slow transfer, and cancels the transfer if the ping goes unanswered.
fn watch(transfer: &Transfer, ping: &mut Option<Transfer>, site: &Site, patience: Duration) {
    match ping.as_ref().map(Transfer::test) {
        _ if transfer.test().is_some() => {}
        Some(None) => {}
        Some(Some(Err(_))) => _ = transfer.cancel(),
        Some(Some(Ok(()))) | None => *ping = site.peer.with_timeout(patience).ping().ok(),
    }
}

struct Round<'c> {
    journal: &'c Journal,
    timeout: Duration,
    patience: Duration,
    began: Instant,
    /// How long it took to notice a failure, at most.
    stalled_for: Duration,
    outcomes: Vec<Outcome>,
    troubles: Vec<(String, Trouble)>,
}

impl<'c> Round<'c> {
    /// Each attempt waits twice as long as the last, so a holder that is only slow is heard in the end.
    fn new(context: &'c Context, objects: usize, patience: Duration, attempt: u32) -> Self {
        let patience = patience * (1 << attempt.min(6));
        Self {
            journal: &context.journal,
            timeout: context.timeout,
            patience,
            began: Instant::now(),
            stalled_for: Duration::ZERO,
            outcomes: vec![Ok(()); objects],
            troubles: Vec::new(),
        }
    }

    fn fail(&mut self, leg: &Leg, error: polyrail::Error) {
        let holder = &leg.site.told.holder;
        log::debug!("a transfer with holder {holder:?} failed: {error}");
        let waited = if error.kind() == EngineError::TimedOut { self.timeout } else { self.patience };
        self.stalled_for = self.stalled_for.max(2 * waited);
        let refused = |kind| Trouble::Refused(Error::new(kind, format!("holder {holder:?} cannot be used: {error}")));
        let trouble = match error.kind() {
            EngineError::Stale | EngineError::UnknownRegion => Some(Trouble::Stale),
            EngineError::Cancelled | EngineError::TimedOut => Some(Trouble::Stalled),
            EngineError::Unreachable | EngineError::Limit => Some(refused(ErrorKind::Unreachable)),
            EngineError::Unauthorized => Some(refused(ErrorKind::Unauthorized)),
            EngineError::Version => Some(refused(ErrorKind::Version)),
            _ => None,
        };
        match trouble {
            Some(Trouble::Stalled) => self.journal.holder_failed(holder, "it does not answer in time"),
            Some(Trouble::Refused(_)) => self.journal.holder_failed(holder, &error),
            _ => {}
        }
        for object in &leg.objects {
            let mut setback = self.outcomes[*object].clone().err().unwrap_or_default();
            setback.restless |= error.effect() == Effect::Unknown;
            setback.fatal = setback.fatal.or_else(|| trouble.is_none().then(|| error.clone().into()));
            self.outcomes[*object] = Err(setback);
        }
        self.troubles.extend(trouble.map(|trouble| (holder.clone(), trouble)));
    }
}

/// Calls `each` with the piece, the offset in it, the offset in the span and the length of each run of a span.
fn cut(
    replica: &[Piece],
    start: u64,
    len: usize,
    mut each: impl FnMut(usize, u64, usize, usize) -> Result<()>,
) -> Result<bool> {
    let mut done = 0;
    while done < len {
        let at = start + done as u64;
        let begun = &replica[..replica.partition_point(|piece| piece.start <= at)];
        let Some(index) = begun.iter().rposition(|piece| at - piece.start < piece.len) else { return Ok(false) };
        let within = at - replica[index].start;
        let run = (len - done).min((replica[index].len - within) as usize);
        each(index, replica[index].offset + within, done, run)?;
        done += run;
    }
    Ok(true)
}

/// What one thread needs to move bytes.
#[derive(Default)]
pub struct Data {
    pub sites: Sites,
    /// For how long the last read or write made progress, which does not count against a call's timeout.
    pub moved_for: Duration,
    staging: Scratch,
    stamps: Scratch,
}

impl Data {
    /// Writes each object to all its replicas. A replica with a gap has lost a mount, and the master will drop it.
    pub fn write(
        &mut self,
        context: &Context,
        buffers: &Buffers,
        writes: &[Write],
        attempt: u32,
        meanwhile: impl FnMut(),
    ) -> Vec<Outcome> {
        let staging = match buffers.staging(&mut self.staging) {
            Ok(staging) => staging,
            Err(error) => return vec![fatal(error); writes.len()],
        };
        let (mut round, mut legs) =
            (Round::new(context, writes.len(), WRITE_PATIENCE, attempt), Legs::new(Batch::write));
        for (object, write) in writes.iter().enumerate() {
            let mut plan = || {
                for replica in write.pieces.chunk_by(|a, b| a.replica == b.replica) {
                    for span in buffers.spans(&write.spans) {
                        let local = buffers.region(span, staging);
                        cut(replica, span.start, span.len, |piece, remote, done, len| {
                            let site = self.sites.get(replica[piece].site)?;
                            Ok(legs.batch(site, object).push(local, span.offset + done, &site.window, remote, len)?)
                        })?;
                    }
                }
                Ok(())
            };
            round.outcomes[object] = plan().or_else(fatal);
        }
        legs.run(&mut round, meanwhile);
        self.conclude(round, buffers, writes)
    }

    /// Reads each object, and then the stamps of the pieces that it came from.
    pub fn read(&mut self, context: &Context, buffers: &mut Buffers, reads: &[Read], attempt: u32) -> Vec<Outcome> {
        // A holder that the master does not hear either is not just slow.
        let is_doubtful = attempt > 0 && reads.iter().flat_map(|read| read.pieces).any(|piece| piece.doubtful);
        let attempt = if is_doubtful { 0 } else { attempt };
        let mut round = Round::new(context, reads.len(), READ_PATIENCE, attempt);
        let read = buffers.staging(&mut self.staging).and_then(|staging| {
            let mut legs = Legs::new(Batch::read);
            let used = plan_bytes(&self.sites, &mut legs, &mut round, buffers, staging, reads);
            let stamps = self.stamps.at_least(&context.engine, used.len() * STAMP)?;
            plan_stamps(&self.sites, &mut legs, stamps, &used)?;
            legs.run(&mut round, || {});
            check_stamps(&mut round, stamps, &used)?;
            let mut whole = reads.iter().zip(&round.outcomes).filter(|(_, outcome)| outcome.is_ok());
            whole.try_for_each(|(read, _)| buffers.unstage(&read.spans, staging))
        });
        match read {
            Ok(()) => self.conclude(round, buffers, reads),
            Err(error) => vec![fatal(error); reads.len()],
        }
    }

    fn conclude(&mut self, mut round: Round, buffers: &Buffers, objects: &[Read]) -> Vec<Outcome> {
        self.moved_for = round.began.elapsed().saturating_sub(round.stalled_for);
        round.troubles.into_iter().for_each(|(holder, trouble)| self.sites.shun(holder, trouble));
        for (outcome, object) in round.outcomes.iter_mut().zip(objects) {
            if let Err(Setback { fatal: fatal @ None, .. }) = outcome {
                *fatal = buffers.check_registered(&object.spans).err();
            }
        }
        round.outcomes
    }
}

/// Returns the pieces that are to be read, each with its object.
fn plan_bytes<'s, 'p>(
    sites: &'s Sites,
    legs: &mut Legs<'s>,
    round: &mut Round,
    buffers: &Buffers,
    staging: &Region,
    reads: &[Read<'p>],
) -> Vec<(usize, &'p Piece)> {
    let mut used = Vec::with_capacity(reads.len());
    for (object, read) in reads.iter().enumerate() {
        let mut last = None;
        for span in buffers.spans(&read.spans) {
            let local = buffers.region(span, staging);
            let planned = cut(read.pieces, span.start, span.len, |index, remote, done, len| {
                used.extend((last.replace(index) != Some(index)).then_some((object, &read.pieces[index])));
                let site = sites.get(read.pieces[index].site)?;
                Ok(legs.batch(site, object).push(local, span.offset + done, &site.data, remote, len)?)
            });
            if planned != Ok(true) {
                round.outcomes[object] = Err(Setback { fatal: planned.err(), restless: false });
                break;
            }
        }
    }
    used.retain(|(object, _)| round.outcomes[*object].is_ok());
    used
}

fn plan_stamps<'s>(sites: &'s Sites, legs: &mut Legs<'s>, landing: &Region, used: &[(usize, &Piece)]) -> Result<()> {
    for (index, (object, piece)) in used.iter().enumerate() {
        let (site, at) = (sites.get(piece.site)?, u64::from(piece.slot) * STAMP as u64);
        legs.batch(site, *object).push_trailing(landing, index * STAMP, &site.stamps, at, STAMP)?;
    }
    Ok(())
}

/// A stamp is zeroed before its piece's space is reused and never comes back. So one that is still there, after all
/// the piece's bytes have been read, shows that they were the object's.
fn check_stamps(round: &mut Round, landing: &Region, used: &[(usize, &Piece)]) -> Result<()> {
    let mut stamps = vec![[0; STAMP]; used.len()];
    landing.read_into(0, stamps.as_flattened_mut())?;
    for ((object, piece), stamp) in used.iter().zip(stamps) {
        if u32::from_le_bytes(stamp) != piece.stamp && round.outcomes[*object].is_ok() {
            round.outcomes[*object] = Err(Setback::default());
        }
    }
    Ok(())
}
