//! One-sided reads and writes of the holders' memory. Anything may happen between two of their steps.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use polyrail_store::internal::wire::{MountInfo, Piece};

use crate::world::{Event, Node, SECOND, Sabotage, Time, World};

pub struct Transfer {
    pub owner: Owner,
    pub steps: VecDeque<Step>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Client { client: usize, call: u64, item: usize },
    Fetch { holder: usize, link: Option<usize>, task: u64 },
}

/// A `part` is a range of the transfer's own bytes.
#[derive(Debug)]
pub enum Step {
    Read { holder: usize, mount: u64, offset: usize, part: Range<usize> },
    Write { holder: usize, mount: u64, write_region: u64, offset: usize, part: Range<usize> },
    Check { holder: usize, slot: u32, stamp: u32 },
}

impl Step {
    fn holder(&self) -> usize {
        let (Step::Read { holder, .. } | Step::Write { holder, .. } | Step::Check { holder, .. }) = self;
        *holder
    }
}

fn number(opaque: &[u8]) -> u64 {
    opaque[0].into()
}

/// Reads a range from some replica that has it, and then the stamps of the pieces used.
pub fn reading<'a>(
    random: &mut Rng,
    pieces: &[Piece],
    mount: impl Fn(u32) -> &'a MountInfo,
    start: u64,
    len: u64,
) -> Option<VecDeque<Step>> {
    let mut replicas: Vec<_> = pieces.chunk_by(|a, b| a.replica == b.replica).collect();
    random.shuffle(&mut replicas);
    replicas.into_iter().find_map(|replica| {
        let (mut reads, mut checks, mut at, end) = (VecDeque::new(), Vec::new(), start, start + len);
        while at < end {
            let piece = replica.iter().find(|piece| (piece.start..piece.start + piece.len).contains(&at))?;
            let (mount, to) = (mount(piece.mount), end.min(piece.start + piece.len));
            let (holder, mount) = (number(&mount.card) as usize, number(&mount.data));
            let (offset, part) = (piece.offset + at - piece.start, (at - start) as usize..(to - start) as usize);
            reads.push_back(Step::Read { holder, mount, offset: offset as usize, part });
            checks.push(Step::Check { holder, slot: piece.slot, stamp: piece.stamp });
            at = to;
        }
        reads.extend(checks);
        Some(reads)
    })
}

/// Writes every piece of a reservation through its mount's write region.
pub fn writing<'a>(pieces: &[Piece], mount: impl Fn(u32) -> &'a MountInfo) -> VecDeque<Step> {
    let steps = pieces.iter().map(|piece| {
        let MountInfo { card, data, write_region, .. } = mount(piece.mount);
        let (holder, mount, write_region) = (number(card) as usize, number(data), number(write_region));
        let part = piece.start as usize..(piece.start + piece.len) as usize;
        Step::Write { holder, mount, write_region, offset: piece.offset as usize, part }
    });
    steps.collect()
}

impl World {
    pub fn launch(&mut self, transfer: Transfer) {
        self.continue_later(Box::new(transfer));
    }

    fn continue_later(&mut self, transfer: Box<Transfer>) {
        let is_held_up = !self.is_calm && self.random.u8(..80) == 0;
        let delay = if is_held_up { self.random.u64(..3 * SECOND) } else { self.latency() };
        self.after(delay, Event::Step(transfer));
    }

    pub fn reachable_at(&mut self, transfer: &Transfer) -> Time {
        let owner = match transfer.owner {
            Owner::Client { client, .. } => Node::Client(client),
            Owner::Fetch { holder, .. } => Node::Holder(holder),
        };
        let ends = [Some(owner), transfer.steps.front().map(|step| Node::Holder(step.holder()))];
        let troubles = ends.into_iter().flatten().map(|node| *self.trouble(node));
        troubles.map(|trouble| trouble.paused.max(trouble.isolated)).max().unwrap_or(0)
    }

    pub fn step(&mut self, mut transfer: Box<Transfer>) {
        let step = transfer.steps.pop_front();
        let has_worked = step.as_ref().is_none_or(|step| self.apply(step, &mut transfer.bytes).is_some());
        self.trace(format_args!("{:?}: {step:?} {}", transfer.owner, if has_worked { "works" } else { "fails" }));
        if has_worked && !transfer.steps.is_empty() {
            return self.continue_later(transfer);
        }
        match transfer.owner {
            Owner::Client { client, call, item } => {
                self.transfer_ended(client, call, item, has_worked.then_some(transfer.bytes))
            }
            Owner::Fetch { holder, link, task } => self.fetch_ended(holder, link, task, has_worked),
        }
    }

    fn apply(&mut self, step: &Step, bytes: &mut [u8]) -> Option<()> {
        let (checks_stamps, fences) = (!self.lacks(Sabotage::StampsUnchecked), !self.lacks(Sabotage::WindowsStayOpen));
        let memory = &mut Some(&mut self.holders[step.holder()]).filter(|holder| holder.is_alive)?.memory;
        match step {
            Step::Read { mount, offset, part, .. } => {
                bytes[part.clone()].copy_from_slice(&memory.mounts.get(mount)?.bytes[*offset..][..part.len()]);
            }
            Step::Write { mount, write_region, offset, part, .. } => {
                let mount = memory.mounts.get_mut(mount)?;
                if fences && mount.write_region != *write_region {
                    self.checker.see("a late write stopped by a fence");
                    return None;
                }
                mount.bytes[*offset..][..part.len()].copy_from_slice(&bytes[part.clone()]);
            }
            Step::Check { slot, stamp, .. } if checks_stamps && memory.stamps.get(slot) != Some(stamp) => {
                self.checker.see("a read stopped by a stamp");
                return None;
            }
            Step::Check { .. } => {}
        }
        Some(())
    }
}
