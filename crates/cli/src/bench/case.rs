//! Measuring and verifying one operation at one range size.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use polyrail::{Batch, Engine, Peer, Rights};

use super::layout::Layout;
use super::listener::BorrowedPool;
use super::pool::{Memory, Pool};
use crate::rails::Shares;
use crate::{rpc, stop};

/// Batches are built to cover the pool, but tiny ranges would need too many for that.
const MOST_RANGES: u64 = 1 << 20;
const MOST_BATCHES: u64 = 1 << 16;
const LATENCY_SAMPLES: std::ops::Range<usize> = 3..1_000_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Operation {
    Read,
    Write,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Operation::Read => "read",
            Operation::Write => "write",
        }
    }
}

pub struct Case {
    pub operation: Operation,
    pub layout: Layout,
    pub ranges: u64,
    pub in_flight: usize,
    pub duration: Duration,
}

pub struct Figures {
    pub bytes: u64,
    pub elapsed: Duration,
    pub shares: Shares,
    pub build_ns_per_range: f64,
    pub latency: Duration,
    pub latency_samples: usize,
}

pub struct Bench {
    peer: Peer,
    local: Pool,
    remote: BorrowedPool,
}

impl Bench {
    pub fn prepare(engine: &Engine, peer: Peer, memory: Memory, len: u64) -> Result<Bench> {
        let local = Pool::new(engine, memory, len, Rights::None, rpc::random())?;
        let remote = BorrowedPool::new(engine, &peer, memory, len)?;
        Ok(Bench { peer, local, remote })
    }

    pub fn measure(&self, case: &Case) -> Result<Figures> {
        let started = Instant::now();
        let batches = self.build(case)?;
        let build_ns_per_range = started.elapsed().as_secs_f64() * 1e9 / (batches.len() as u64 * case.ranges) as f64;
        let ranges_moved_by = |submitted: usize| submitted.min(batches.len()) as u64 * case.ranges;

        // The timed part repeats its batches, and a repeat would hide a dropped slice. So first each runs only once.
        let started = Instant::now();
        let submitted = self.stream(case, &batches, |submitted| {
            submitted < batches.len() && (submitted < case.in_flight || started.elapsed() < case.duration / 4)
        })?;
        self.verify(case, ranges_moved_by(submitted))?;

        let started = Instant::now();
        let warm_up = self.stream(case, &batches, |_| started.elapsed() < case.duration / 4)?;
        let lanes_before = self.peer.lanes();
        let started = Instant::now();
        let timed = self.stream(case, &batches, |submitted| submitted == 0 || started.elapsed() < case.duration)?;
        let elapsed = started.elapsed();
        let shares = Shares::between(&lanes_before, &self.peer.lanes());

        let moved = ranges_moved_by(timed.max(warm_up));
        let mut latencies = self.time_single_transfers(case, moved)?;
        latencies.sort_unstable();
        self.verify(case, moved)?;

        Ok(Figures {
            bytes: timed as u64 * case.ranges * case.layout.size(),
            elapsed,
            shares,
            build_ns_per_range,
            latency: latencies[latencies.len() / 2],
            latency_samples: latencies.len(),
        })
    }

    /// No two of the batches share a byte.
    fn build(&self, case: &Case) -> Result<Vec<Batch>> {
        let count = (case.layout.slots().min(MOST_RANGES) / case.ranges).clamp(1, MOST_BATCHES);
        let mut offsets = case.layout.offsets();
        let build_one = |_| {
            stop::check()?;
            let mut batch = match case.operation {
                Operation::Read => Batch::read(),
                Operation::Write => Batch::write(),
            };
            batch.reserve(case.ranges as usize);
            for (local, remote) in offsets.by_ref().take(case.ranges as usize) {
                batch.push(
                    &self.local.region,
                    local as usize,
                    &self.remote.region,
                    remote,
                    case.layout.size() as usize,
                )?;
            }
            Ok(batch)
        };
        (0..count).map(build_one).collect()
    }

    /// Submits the batches in turn while `wants_more` of how many went so far, waits for all, and returns that number.
    fn stream(&self, case: &Case, batches: &[Batch], wants_more: impl Fn(usize) -> bool) -> Result<usize> {
        let mut in_flight = VecDeque::with_capacity(case.in_flight);
        let mut submitted = 0;
        loop {
            while in_flight.len() < case.in_flight && wants_more(submitted) {
                in_flight.push_back(self.peer.submit(&batches[submitted % batches.len()])?);
                submitted += 1;
            }
            let Some(oldest) = in_flight.pop_front() else { return Ok(submitted) };
            stop::wait(&oldest)?;
        }
    }

    /// Times one range at a time, going round the first `ranges` of the layout.
    fn time_single_transfers(&self, case: &Case, ranges: u64) -> Result<Vec<Duration>> {
        let (peer, local, remote) = (&self.peer, &self.local.region, &self.remote.region);
        let size = case.layout.size() as usize;
        let mut latencies = Vec::new();
        let began = Instant::now();
        for (local_offset, remote_offset) in case.layout.offsets().take(ranges as usize).cycle() {
            let started = Instant::now();
            stop::wait(&match case.operation {
                Operation::Read => peer.read(local, local_offset as usize, remote, remote_offset, size)?,
                Operation::Write => peer.write(local, local_offset as usize, remote, remote_offset, size)?,
            })?;
            latencies.push(started.elapsed());
            let enough = if started - began < case.duration / 4 { LATENCY_SAMPLES.end } else { LATENCY_SAMPLES.start };
            if latencies.len() >= enough {
                break;
            }
        }
        Ok(latencies)
    }

    fn verify(&self, case: &Case, ranges: u64) -> Result<()> {
        let layout = case.layout;
        let (pool, wrong) = match case.operation {
            Operation::Read => {
                let offsets = layout.offsets().take(ranges as usize);
                ("local", self.local.check_and_reset(self.remote.seed, layout.size(), offsets)?)
            }
            Operation::Write => ("remote", self.remote.check_and_reset(self.local.seed, layout, ranges)?),
        };
        match wrong {
            Some(offset) => bail!("verification failed: byte {offset} of the {pool} pool is wrong"),
            None => Ok(()),
        }
    }
}
