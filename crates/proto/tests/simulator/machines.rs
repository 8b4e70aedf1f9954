//! Two machines with eight GPUs and 3.2 Tbit/s each, as a model of rates that drives the real initiator.
//!
//! Each NIC's rate is shared fairly among the lanes that have bytes for it. Processors cost nothing, and nothing fails.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use polyrail_proto::initiator::{Action, Initiator, Offload, SliceLimits, Submission, Work};
use polyrail_proto::pairing::{LaneCounts, Topology};
use polyrail_proto::slice::{ALWAYS_COPIED, Range, Ranges};
use polyrail_proto::wire::{Op, Place, Reply, Request, Transport};
use polyrail_proto::{LaneId, Time};

use crate::fabric::{Fabric, Wiring, ends};

pub const GPUS: usize = 8;
/// Of each machine, in bytes a second.
pub const LINE_RATE: f64 = 400e9;
pub const RANGE: u64 = 32 << 10;
const ROUND_TRIP: Duration = Duration::from_micros(20);
const STEP: Duration = Duration::from_micros(1);
/// Two round trips of TCP, and making and connecting two queue pairs.
const DIAL: Duration = Duration::from_millis(2);
/// How many reads a ConnectX has under way on one queue pair.
const MOST_READS: f64 = 16.0;

/// What to transfer, again and again.
#[derive(Clone, Copy)]
pub struct Job {
    pub reads: bool,
    pub bytes: u64,
    /// The GPU at each end, unless both are host memory.
    pub gpus: Option<[usize; 2]>,
}

#[derive(Default)]
struct Lane {
    rails: [usize; 2],
    /// Each request with when it reaches the NIC that sends its bytes, and how many of those are left.
    queue: VecDeque<(Request, Time, f64)>,
    /// Bytes a second.
    rate: f64,
}

/// Bytes that have been delivered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub bytes: u64,
    pub copied: u64,
    /// Those of GPUs that took the GPUs' own NICs at both ends.
    pub near: u64,
}

pub struct Machines {
    pub now: Time,
    pub counts: Counts,
    topology: Topology,
    nics: [usize; 2],
    offload: Offload,
    initiator: Initiator<Job>,
    tick_at: Time,
    lanes: BTreeMap<LaneId, Lane>,
    /// The lanes that the rates were last shared among.
    sending: Vec<LaneId>,
    dials: VecDeque<(Time, LaneId)>,
    replies: VecDeque<(Time, LaneId, Request)>,
    /// Whether a transfer that ends is submitted again.
    repeats: bool,
}

/// A GPU shares a PCIe switch with its NICs, and half of them are on each node.
fn beside_gpu(gpu: usize) -> Place {
    Place { node: Some(gpu as u32 / 4), root_port: Some(gpu as u64), switch: Some(gpu as u64), is_gpu: false }
}

impl Machines {
    /// With this many NICs on each side. The `verbs` rail posts slices, and any other exports the long ones.
    pub fn new(transport: Transport, nics: [usize; 2]) -> Self {
        let speeds = nics.map(|count| vec![(LINE_RATE * 8e-6) as u32 / count as u32; count]);
        let mut fabric = Fabric::new(Wiring::OneSubnet, [&speeds[0], &speeds[1]], &mut fastrand::Rng::with_seed(0));
        for (rails, count) in fabric.rails.iter_mut().zip(nics) {
            for (index, rail) in rails.iter_mut().enumerate() {
                (rail.transport, rail.name) = (transport, format!("efa/{index}"));
                rail.place = beside_gpu(index * GPUS / count);
            }
        }
        let [local, remote] = fabric.rails;
        let topology = Topology { local, remote, detour: None };
        let (now, counts, tick_at, lanes, sending, dials, replies) = Default::default();
        let offload = if transport == Transport::Verbs { Offload::ALL } else { Offload::NONE };
        let initiator = Initiator::new(&topology, LaneCounts { first: 4, most: 32 }, 1);
        Self { now, counts, topology, nics, offload, initiator, tick_at, lanes, sending, dials, replies, repeats: true }
    }

    /// Takes one of the initiator's NICs away, or brings all back.
    pub fn unplug(&mut self, nic: Option<usize>) {
        let mut topology = self.topology.clone();
        nic.inspect(|nic| _ = topology.local.remove(*nic));
        self.initiator.set_topology(&topology);
    }

    /// Submits a transfer of scattered ranges. Their regions are named after their GPUs.
    pub fn start(&mut self, job: Job) {
        let ([local_region, region], mut ranges) =
            (job.gpus.unwrap_or([GPUS; 2]).map(|gpu| gpu as u64), Ranges::default());
        for at in (0..job.bytes).step_by(RANGE as usize) {
            ranges.push(Range { local: 2 * at, local_region, region, offset: 2 * at, len: RANGE.min(job.bytes - at) });
        }
        let work = if job.reads { Work::Read(Arc::new(ranges)) } else { Work::Write(Arc::new(ranges)) };
        let places = job.gpus.map(|gpus| gpus.map(|gpu| Place { is_gpu: true, ..beside_gpu(gpu) })).unwrap_or_default();
        self.initiator.submit(self.now, Submission { work, places, deadline: Time::MAX, ..Submission::default() }, job);
    }

    /// Returns what was delivered meanwhile.
    pub fn run_for(&mut self, span: Duration) -> Counts {
        let end = self.now + span;
        self.counts = Counts::default();
        while self.now < end {
            self.step();
        }
        self.counts
    }

    /// Lets the transfers end, and starts no more.
    pub fn finish(&mut self) {
        self.repeats = false;
        while self.initiator.active() > 0 {
            self.step();
        }
        self.repeats = true;
    }

    fn step(&mut self) {
        self.carry_out_actions();
        self.move_bytes();
        self.now += STEP;
        while let Some((_, lane)) = self.dials.pop_front_if(|(at, _)| *at <= self.now) {
            let limits =
                SliceLimits { largest: 4 << 20, efficient: 128 << 10, offload: self.offload, ..SliceLimits::STREAM };
            self.initiator.opened(self.now, lane, limits);
        }
        while let Some((_, lane, request)) = self.replies.pop_front_if(|(at, ..)| *at <= self.now) {
            if let Some(rails) = self.lanes.get(&lane).map(|lane| lane.rails) {
                self.count(rails, &request);
                self.initiator.reply(self.now, lane, request.id, Reply::ok(0), &[]).unwrap();
            }
        }
        if self.now >= self.tick_at {
            self.initiator.tick(self.now, |_| true);
            self.tick_at = self.now + Duration::from_millis(4);
        }
    }

    fn carry_out_actions(&mut self) {
        self.initiator.advance(self.now);
        while let Some(action) = self.initiator.poll() {
            match action {
                Action::Dial(id, route) => {
                    self.lanes.insert(id, Lane { rails: ends(&route), ..Lane::default() });
                    self.dials.push_back((self.now + DIAL, id));
                }
                Action::Send(id) => {
                    let (mut requests, Some(lane)) = (Vec::new(), self.lanes.get_mut(&id)) else { continue };
                    self.initiator.take_requests(id, &mut requests);
                    for request in requests {
                        let bytes =
                            if let Op::Read(slice) | Op::Write(slice) = &request.op { slice.bytes() } else { 0 };
                        lane.queue.push_back((request, self.now + ROUND_TRIP / 2, bytes as f64));
                    }
                }
                Action::Close(id, failure) => {
                    self.lanes.remove(&id);
                    self.initiator.closed(self.now, id, failure);
                    self.initiator.advance(self.now);
                }
                Action::End(job, outcome) => {
                    outcome.unwrap();
                    if self.repeats {
                        self.start(job);
                    }
                }
                Action::Zero(..) | Action::Failed(..) | Action::Opened(..) => {}
            }
        }
    }

    fn move_bytes(&mut self) {
        let now = self.now;
        let is_sending = |lane: &Lane| lane.queue.front().is_some_and(|(_, from, _)| *from <= now);
        let sending: Vec<_> = self.lanes.iter().filter(|(_, lane)| is_sending(lane)).map(|(id, _)| *id).collect();
        if sending != self.sending {
            self.sending = sending;
            self.share_rates();
        }
        for (id, lane) in self.lanes.iter_mut().filter(|(_, lane)| is_sending(lane)) {
            let mut budget = lane.rate * STEP.as_secs_f64();
            while is_sending(lane) && budget > 0.0 {
                let left = &mut lane.queue[0].2;
                (budget, *left) = (budget - *left, *left - budget);
                if let Some((request, ..)) = lane.queue.pop_front_if(|(.., left)| *left <= 0.0) {
                    self.replies.push_back((now + ROUND_TRIP / 2, *id, request));
                }
            }
        }
    }

    /// Raises all rates together, and stops each lane's when one of its NICs is full or it has all the reads that it may.
    fn share_rates(&mut self) {
        let mut spare = self.nics.map(|count| vec![LINE_RATE / count as f64; count]);
        let mut rising: Vec<_> =
            self.lanes.iter_mut().filter(|(id, _)| self.sending.binary_search(id).is_ok()).map(|it| it.1).collect();
        let most = |lane: &Lane| match lane.queue[0].0.op {
            Op::Read(_) if self.offload == Offload::ALL => MOST_READS * RANGE as f64 / ROUND_TRIP.as_secs_f64(),
            _ => f64::MAX,
        };
        rising.iter_mut().for_each(|lane| lane.rate = 0.0);
        while !rising.is_empty() {
            let mut users = self.nics.map(|count| vec![0.0; count]);
            rising.iter().for_each(|lane| (0..2).for_each(|side| users[side][lane.rails[side]] += 1.0));
            let room = |lane: &Lane| {
                let on_nics = (0..2).map(|side| spare[side][lane.rails[side]] / users[side][lane.rails[side]]);
                on_nics.fold(most(lane) - lane.rate, f64::min)
            };
            let rise = rising.iter().map(|lane| room(lane)).fold(f64::MAX, f64::min);
            for lane in &mut rising {
                lane.rate += rise;
                (0..2).for_each(|side| spare[side][lane.rails[side]] -= rise);
            }
            rising
                .retain(|lane| most(lane) - lane.rate > 1.0 && (0..2).all(|side| spare[side][lane.rails[side]] > 1.0));
        }
    }

    fn count(&mut self, rails: [usize; 2], request: &Request) {
        let (Op::Read(slice) | Op::Write(slice)) = &request.op else { return };
        let range = slice.ranges().next().expect("a slice is not empty");
        let is_copied = if self.offload == Offload::ALL { !request.one_sided } else { slice.bytes() <= ALWAYS_COPIED };
        let gpus = [0, 1].map(|side| (rails[side] * GPUS / self.nics[side]) as u64);
        self.counts.bytes += slice.bytes();
        self.counts.copied += u64::from(is_copied) * slice.bytes();
        self.counts.near += u64::from(gpus == [range.local_region, range.region]) * slice.bytes();
    }
}
