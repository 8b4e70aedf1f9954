//! Turning reservations into objects.
//!
//! The new value is recorded at its holders before the old is dropped, so that a new master finds one or the other.
//! Commits of one key take turns, so that it never finds the loser of a race recorded with the higher version.

use super::pool::Needs;
use super::{Conn, Directory, ObjectId};
use crate::wire::{Refusal, Written};

/// How far one reservation has come. The flag says whether it is to replace.
#[derive(Clone, Copy)]
pub enum Step {
    Queued(ObjectId, bool),
    Recording(ObjectId),
    Done(Result<(), Refusal>),
}

impl Step {
    pub fn outcome(&self) -> Option<Result<(), Refusal>> {
        if let Self::Done(outcome) = self { Some(*outcome) } else { None }
    }
}

impl Directory {
    pub(super) fn begin_commit(&mut self, conn: Conn, tickets: &[(u64, Written)]) -> Vec<Step> {
        let session = self.clients.entry(conn).or_default();
        let ended: Vec<_> =
            tickets.iter().map(|(ticket, written)| Some((session.reservations.remove(ticket)?, *written))).collect();
        let restless = ended.iter().flatten().filter(|(_, written)| *written == Written::Unknown);
        self.catalog.fence(restless.map(|((id, _), _)| *id));
        let steps = ended.into_iter().map(|ended| match ended {
            Some(((id, replace), Written::Wholly)) => Step::Queued(id, replace),
            Some(((id, _), _)) => self.give_up(id, Refusal::Again),
            None => Step::Done(Err(Refusal::Again)),
        });
        steps.collect()
    }

    /// Takes the next step for each, now that the holders have done what the last ones needed. Returns whether any did.
    pub(super) fn advance_commit(&mut self, steps: &mut [Step], is_wanted: bool, needs: &mut Needs) -> bool {
        let mut moved = false;
        // Last to first, for the reason that uses are counted so.
        for step in steps.iter_mut().rev() {
            if let Step::Recording(id) = *step {
                (*step, moved) = (self.install(id, needs), true);
            }
        }
        for step in steps {
            let Step::Queued(id, replace) = *step else { continue };
            let key = &self.catalog.object(id).key;
            let hash = self.catalog.hash(key);
            *step = if !is_wanted {
                self.give_up(id, Refusal::Again)
            } else if self.committing.contains(&hash) {
                continue;
            } else if !replace && self.catalog.find(key).is_some() {
                self.give_up(id, Refusal::Exists)
            } else {
                self.committing.insert(hash);
                self.catalog.objects[id as usize].version = self.next_version();
                self.catalog.record(id, needs);
                Step::Recording(id)
            };
            moved = true;
        }
        moved
    }

    fn install(&mut self, id: ObjectId, needs: &mut Needs) -> Step {
        let hash = self.catalog.hash(&self.catalog.object(id).key);
        self.committing.remove(&hash);
        let step = if self.catalog.count_replicas(id) == 0 {
            self.give_up(id, Refusal::Again)
        } else {
            if let Some(old) = self.catalog.find(&self.catalog.object(id).key) {
                self.catalog.displace(old);
            }
            self.catalog.enter(id);
            let replicas = self.catalog.prune(id);
            self.copying.look_again |= self.catalog.object(id).short && replicas < self.catalog.holders.len();
            self.counters.puts += 1;
            Step::Done(Ok(()))
        };
        self.catalog.await_drops(hash, needs);
        step
    }

    fn give_up(&mut self, id: ObjectId, refusal: Refusal) -> Step {
        self.catalog.discard(id);
        Step::Done(Err(refusal))
    }
}
