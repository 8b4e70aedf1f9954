//! Works out, from what the holders really have, when an object may be lost and when a holder may be expelled.

use std::collections::BTreeSet;

use polyrail_store::Version;
use polyrail_store::internal::Durable;
use polyrail_store::internal::wire::{Command, Record, ToMaster};

use crate::holder::Holder;
use crate::world::{PATIENCE, SECOND, World};

#[derive(Default)]
pub struct Losses {
    /// The values that have lost a piece without warning, which a drain may not yet know of.
    damaged: BTreeSet<Version>,
    /// The keys that some drain has given up.
    reported: BTreeSet<String>,
}

impl World {
    pub fn is_member(&self, holder: &Holder) -> bool {
        holder.is_alive && self.disk.durable.members.iter().any(|member| Some(member.id) == holder.member)
    }

    /// One mount of a holder is about to go, or all of them. A graceful unmount may lose only what was reported.
    pub fn note_loss(&mut self, holder: usize, mount: Option<u64>, is_graceful: bool) {
        let goes = |on: usize, record: &Record| on == holder && mount.is_none_or(|mount| mount == record.mount);
        let mut staying = Vec::new();
        for (id, other) in self.holders.iter().enumerate().filter(|(_, other)| self.is_member(other)) {
            // The master may already have dropped what is being moved.
            let stays = |record: &&Record| !goes(id, record) && !other.memory.mounts[&record.mount].is_draining;
            staying.extend(other.ledger.records().filter(stays));
        }
        staying.sort_by_key(|record| (record.replica, record.start));
        for record in self.holders[holder].ledger.records().filter(|record| goes(holder, record)) {
            if !is_graceful {
                self.losses.damaged.insert(record.version);
            }
            let is_excused =
                self.losses.damaged.contains(&record.version) || self.losses.reported.contains(&record.key);
            let others: Vec<_> = staying.iter().copied().filter(|other| other.version == record.version).collect();
            if is_excused && !others.chunk_by(|a, b| a.replica == b.replica).any(is_whole) {
                self.checker.lose(record.key[1..].parse().expect("keys are numbered"));
            }
        }
    }

    pub fn note_expulsion(&mut self, member: Version) {
        if let Some(holder) = self.holders.iter().position(|it| it.is_alive && it.member == Some(member)) {
            self.note_loss(holder, None, false);
        }
    }

    pub fn note_command(&mut self, command: &Command) {
        if let Command::Drained { outcome, .. } = command {
            if outcome.moved > 0 {
                self.checker.see("a drain that moved pieces");
            }
            if outcome.lost > 0 {
                self.checker.see("a drain that left objects behind");
            }
            self.losses.reported.extend(outcome.lost_keys.iter().cloned());
        }
    }

    pub fn hear_holder(&mut self, master: usize, holder: usize, message: &ToMaster) {
        let holder = &mut self.holders[holder];
        if self.masters[master].is_deposed {
            holder.suspect_until = holder.suspect_until.max(self.now + PATIENCE + SECOND);
            self.checker.see("a deposed master that a holder reached");
        } else if !matches!(message, ToMaster::Join(_)) {
            holder.last_heard = self.now;
        }
    }

    /// Losing a holder excuses losing its objects, so no master may expel one that has given no cause.
    pub fn judge_expulsions(&mut self, master: usize, next: &Durable) {
        for (id, holder) in self.holders.iter().enumerate().filter(|_| !self.masters[master].is_deposed) {
            let goes = self.is_member(holder) && next.members.iter().all(|member| Some(member.id) != holder.member);
            if goes && holder.suspect_until < holder.last_heard {
                self.checker.fail(9, format!("Holder({id}) is expelled, though nothing was wrong with it"));
            }
        }
    }
}

/// Whether the pieces of one replica, in order, leave no gap.
fn is_whole(pieces: &[&Record]) -> bool {
    let reach = |reached: u64, piece: &&Record| (piece.start <= reached).then(|| reached.max(piece.start + piece.len));
    pieces.iter().try_fold(0, reach) == Some(pieces[0].size)
}
