//! Moving objects' bytes: one transfer for each holder, however many objects it has.

use std::ops::Range;
use std::time::{Duration, Instant};

use polyrail::{Batch, Effect, ErrorKind as EngineError, Region, Transfer};

use super::buffers::{Buffers, Scratch};
use super::mounts::{KnownMounts, Problem, RemoteMount};
use crate::net::context::Context;
use crate::net::event_log::EventLog;
use crate::wire::Piece;
use crate::{Error, ErrorKind, Result};

/// How long a transfer runs before its holder is asked for a sign of life.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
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
pub struct Failure {
    /// Trying again would not help.
    pub fatal: Option<Error>,
    /// Its bytes may still land at a holder.
    pub may_still_land: bool,
}

pub type Outcome = std::result::Result<(), Failure>;

fn fatal(error: Error) -> Outcome {
    Err(Failure { fatal: Some(error), may_still_land: false })
}

/// One holder's share of a round.
struct HolderBatch<'s> {
    mount: &'s RemoteMount,
    batch: Batch,
    /// The objects in it, by index.
    objects: Vec<usize>,
}

struct HolderBatches<'s> {
    batches: Vec<HolderBatch<'s>>,
    new_batch: fn() -> Batch,
}

impl<'s> HolderBatches<'s> {
    fn new(new_batch: fn() -> Batch) -> Self {
        Self { batches: Vec::new(), new_batch }
    }

    fn batch(&mut self, mount: &'s RemoteMount, object: usize) -> &mut Batch {
        let known = self.batches.iter().rposition(|share| share.mount.peer.incarnation() == mount.peer.incarnation());
        let index = known.unwrap_or_else(|| {
            self.batches.push(HolderBatch { mount, batch: (self.new_batch)(), objects: Vec::new() });
            self.batches.len() - 1
        });
        let share = &mut self.batches[index];
        share.objects.extend((share.objects.last() != Some(&object)).then_some(object));
        &mut share.batch
    }

    /// Runs them all to their end, and notes who failed. `meanwhile` is called now and then.
    fn run(mut self, round: &mut Round, mut meanwhile: impl FnMut()) {
        let mut transfers = Vec::with_capacity(self.batches.len());
        for share in &mut self.batches {
            share.batch.set_idle_timeout(round.timeout);
            transfers.push((share.mount.peer.submit(&share.batch), None));
        }
        for (index, share) in self.batches.iter().enumerate() {
            let ended = loop {
                match transfers[index]
                    .0
                    .as_ref()
                    .map_or_else(|error| Some(Err(error.clone())), |it| it.wait_for(CHECK_INTERVAL))
                {
                    Some(ended) => break ended,
                    None => meanwhile(),
                }
                for ((transfer, ping), share) in transfers.iter_mut().zip(&self.batches).skip(index) {
                    transfer.iter().for_each(|transfer| watch(transfer, ping, share.mount, round.patience));
                }
            };
            let worked_before = share.mount.works.replace(ended.is_ok());
            match ended {
                Ok(()) if worked_before => {}
                Ok(()) => round.event_log.holder_answered(&share.mount.info.holder),
                Err(error) => round.fail(share, error),
            }
        }
    }
}

/// Keeps a ping going beside a slow transfer, and cancels the transfer if the ping goes unanswered.
fn watch(transfer: &Transfer, ping: &mut Option<Transfer>, mount: &RemoteMount, patience: Duration) {
    match ping.as_ref().map(Transfer::test) {
        _ if transfer.test().is_some() => {}
        Some(None) => {}
        Some(Some(Err(_))) => _ = transfer.cancel(),
        Some(Some(Ok(()))) | None => *ping = mount.peer.with_timeout(patience).ping().ok(),
    }
}

struct Round<'c> {
    event_log: &'c EventLog,
    timeout: Duration,
    patience: Duration,
    began: Instant,
    /// How long it took to notice a failure, at most.
    stalled_for: Duration,
    outcomes: Vec<Outcome>,
    problems: Vec<(String, Problem)>,
}

impl<'c> Round<'c> {
    /// Each attempt waits twice as long as the last, so a holder that is only slow is heard in the end.
    fn new(context: &'c Context, objects: usize, patience: Duration, attempt: u32) -> Self {
        let patience = patience * (1 << attempt.min(6));
        Self {
            event_log: &context.event_log,
            timeout: context.timeout,
            patience,
            began: Instant::now(),
            stalled_for: Duration::ZERO,
            outcomes: vec![Ok(()); objects],
            problems: Vec::new(),
        }
    }

    fn fail(&mut self, share: &HolderBatch, error: polyrail::Error) {
        let holder = &share.mount.info.holder;
        log::debug!("a transfer with holder {holder:?} failed: {error}");
        let waited = if error.kind() == EngineError::TimedOut { self.timeout } else { self.patience };
        self.stalled_for = self.stalled_for.max(2 * waited);
        let refused = |kind| Problem::Refused(Error::new(kind, format!("holder {holder:?} cannot be used: {error}")));
        let problem = match error.kind() {
            EngineError::Stale | EngineError::UnknownRegion => Some(Problem::Stale),
            EngineError::Cancelled | EngineError::TimedOut => Some(Problem::Stalled),
            EngineError::Unreachable | EngineError::Limit => Some(refused(ErrorKind::Unreachable)),
            EngineError::Unauthorized => Some(refused(ErrorKind::Unauthorized)),
            EngineError::Version => Some(refused(ErrorKind::Version)),
            _ => None,
        };
        match problem {
            Some(Problem::Stalled) => self.event_log.holder_failed(holder, "it does not answer in time"),
            Some(Problem::Refused(_)) => self.event_log.holder_failed(holder, &error),
            _ => {}
        }
        for object in &share.objects {
            let mut failure = self.outcomes[*object].clone().err().unwrap_or_default();
            failure.may_still_land |= error.effect() == Effect::Unknown;
            failure.fatal = failure.fatal.or_else(|| problem.is_none().then(|| error.clone().into()));
            self.outcomes[*object] = Err(failure);
        }
        self.problems.extend(problem.map(|problem| (holder.clone(), problem)));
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
pub struct Mover {
    pub mounts: KnownMounts,
    /// For how long the last read or write made progress, which does not count against a call's timeout.
    pub moved_for: Duration,
    staging: Scratch,
    stamps: Scratch,
}

impl Mover {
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
        let (mut round, mut batches) =
            (Round::new(context, writes.len(), WRITE_PATIENCE, attempt), HolderBatches::new(Batch::write));
        for (object, write) in writes.iter().enumerate() {
            let mut plan = || {
                for replica in write.pieces.chunk_by(|a, b| a.replica == b.replica) {
                    for span in buffers.spans(&write.spans) {
                        let local = buffers.region(span, staging);
                        cut(replica, span.start, span.len, |piece, remote, done, len| {
                            let mount = self.mounts.get(replica[piece].mount)?;
                            Ok(batches.batch(mount, object).push(
                                local,
                                span.offset + done,
                                &mount.write_region,
                                remote,
                                len,
                            )?)
                        })?;
                    }
                }
                Ok(())
            };
            round.outcomes[object] = plan().or_else(fatal);
        }
        batches.run(&mut round, meanwhile);
        self.conclude(round, buffers, writes)
    }

    /// Reads each object, and then the stamps of the pieces that it came from.
    pub fn read(&mut self, context: &Context, buffers: &mut Buffers, reads: &[Read], attempt: u32) -> Vec<Outcome> {
        // A holder that the master does not hear either is not just slow.
        let is_doubtful = attempt > 0 && reads.iter().flat_map(|read| read.pieces).any(|piece| piece.doubtful);
        let attempt = if is_doubtful { 0 } else { attempt };
        let mut round = Round::new(context, reads.len(), READ_PATIENCE, attempt);
        let read = buffers.staging(&mut self.staging).and_then(|staging| {
            let mut batches = HolderBatches::new(Batch::read);
            let used = plan_bytes(&self.mounts, &mut batches, &mut round, buffers, staging, reads);
            let stamps = self.stamps.at_least(&context.engine, used.len() * STAMP)?;
            plan_stamps(&self.mounts, &mut batches, stamps, &used)?;
            batches.run(&mut round, || {});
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
        round.problems.into_iter().for_each(|(holder, problem)| self.mounts.avoid(holder, problem));
        for (outcome, object) in round.outcomes.iter_mut().zip(objects) {
            if let Err(Failure { fatal: fatal @ None, .. }) = outcome {
                *fatal = buffers.check_registered(&object.spans).err();
            }
        }
        round.outcomes
    }
}

/// Returns the pieces that are to be read, each with its object.
fn plan_bytes<'s, 'p>(
    mounts: &'s KnownMounts,
    batches: &mut HolderBatches<'s>,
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
                let mount = mounts.get(read.pieces[index].mount)?;
                Ok(batches.batch(mount, object).push(local, span.offset + done, &mount.data, remote, len)?)
            });
            if planned != Ok(true) {
                round.outcomes[object] = Err(Failure { fatal: planned.err(), may_still_land: false });
                break;
            }
        }
    }
    used.retain(|(object, _)| round.outcomes[*object].is_ok());
    used
}

fn plan_stamps<'s>(
    mounts: &'s KnownMounts,
    batches: &mut HolderBatches<'s>,
    landing: &Region,
    used: &[(usize, &Piece)],
) -> Result<()> {
    for (index, (object, piece)) in used.iter().enumerate() {
        let (mount, at) = (mounts.get(piece.mount)?, u64::from(piece.slot) * STAMP as u64);
        batches.batch(mount, *object).push_trailing(landing, index * STAMP, &mount.stamps, at, STAMP)?;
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
            round.outcomes[*object] = Err(Failure::default());
        }
    }
    Ok(())
}
