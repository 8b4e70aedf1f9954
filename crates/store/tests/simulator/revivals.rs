//! Works out when a removed value may come back: only while the leader has neither the state under which it was
//! removed, nor a holder that saw that.

use crate::checker::Moment;
use crate::world::World;

#[derive(Default)]
pub struct Revivals {
    /// Changes up to here have lost all their witnesses.
    forgotten: Moment,
    /// The last change that was made while the leader did not know of some holder with objects.
    unshared: Moment,
    /// The last of those that was made while a second master ran.
    split: Moment,
    /// The last change of state, until a witness has told the leader what came before.
    handover: Option<Handover>,
}

struct Handover {
    at: Moment,
    /// The holders that had been told everything.
    witnesses: Vec<usize>,
    /// A witness may be late, so the leader need not have waited for it.
    is_disturbed: bool,
}

impl World {
    /// The leader is about to be followed by one that does not have its state.
    pub fn note_change_of_state(&mut self) {
        let at = self.checker.moment();
        let is_witness = |id: &usize| {
            let holder = &self.holders[*id];
            holder.is_alive && holder.member.zip(self.leader()).is_some_and(|(it, leader)| leader.is_up_to_date(it))
        };
        let witnesses: Vec<_> = (0..self.holders.len()).filter(is_witness).collect();
        let is_troubled = |id: &usize| self.holders[*id].suspect_until > self.now || self.holders[*id].link.is_none();
        let is_disturbed = self.has_rivals() || !self.plan.is_elected || witnesses.iter().all(is_troubled);
        let revivals = &mut self.revivals;
        revivals.forgotten = revivals.forgotten.max(revivals.unshared);
        if let Some(unfinished) = revivals.handover.replace(Handover { at, witnesses, is_disturbed }) {
            revivals.forgotten = unfinished.at.max(revivals.forgotten);
        }
        self.update_excuses();
    }

    pub fn note_fault(&mut self) {
        self.revivals.handover.iter_mut().for_each(|handover| handover.is_disturbed = true);
        self.update_excuses();
    }

    pub fn note_death(&mut self, holder: usize) {
        self.revivals.handover.iter_mut().for_each(|handover| handover.witnesses.retain(|it| *it != holder));
        self.update_excuses();
    }

    /// The leader has answered a put or a remove.
    pub fn note_answer(&mut self) {
        let is_known = |id| self.disk().durable.members.iter().any(|member| Some(member.id) == id);
        let mut with_objects = self.holders.iter().filter(|it| it.is_alive && it.ledger.records().next().is_some());
        let misses_a_holder = with_objects.any(|holder| !is_known(holder.member));
        if self.revivals.handover.is_some() || misses_a_holder {
            self.revivals.unshared = self.checker.moment();
        }
        if misses_a_holder && self.has_rivals() {
            self.revivals.split = self.checker.moment();
        }
    }

    /// A master that restarts forgets what it changed for holders that it has never heard of. It can refuse those
    /// that have been without a master since, but not those that a rival has served.
    pub fn note_restart(&mut self) {
        self.revivals.forgotten = self.revivals.forgotten.max(self.revivals.split);
        self.update_excuses();
    }

    fn has_rivals(&self) -> bool {
        self.masters.iter().filter(|master| master.directory.is_some()).count() > 1
    }

    pub fn note_arrivals(&mut self) {
        let Some(handover) = &self.revivals.handover else { return };
        let has_reported = |id: &usize| {
            let member = self.holders[*id].member;
            self.holders[*id].link.is_some_and(|link| Some(self.links[link].master) == self.leading())
                && member.zip(self.leader()).is_some_and(|(it, leader)| leader.is_up_to_date(it))
        };
        let has_new_state = self.leading().is_some_and(|it| self.masters[it].cluster == self.disk().durable.cluster);
        if has_new_state && handover.witnesses.iter().any(has_reported) {
            self.checker.see("a witness that reached a master without the state");
            self.revivals.handover = None;
            self.update_excuses();
        }
    }

    fn update_excuses(&mut self) {
        let unheard = self.revivals.handover.as_ref().filter(|it| it.is_disturbed || it.witnesses.is_empty());
        self.checker.set_unwitnessed(unheard.map_or(0, |handover| handover.at).max(self.revivals.forgotten));
    }
}
