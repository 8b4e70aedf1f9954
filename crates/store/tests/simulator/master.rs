//! Drives the real directory: its ticks, its durable state, its death and its deposition.

use std::time::Duration;

use polyrail_store::internal::wire::{Command, FromMaster, ToMaster};
use polyrail_store::internal::{Action, Config, Directory, Durable, Member};

use crate::world::{Event, MILLISECOND, Node, SECOND, Sabotage, TICK, Trouble, World};

pub struct Master {
    /// `None` once it has died.
    pub directory: Option<Directory>,
    /// It has lost its lease. It can save nothing and answers no client, but may still reach holders.
    pub is_deposed: bool,
    pub trouble: Trouble,
    evictions: u64,
}

/// The state file, or etcd.
#[derive(Default)]
pub struct Disk {
    pub durable: Durable,
    revision: u64,
    expelled: Vec<Member>,
}

impl World {
    pub fn leader(&self) -> Option<&Directory> {
        self.masters.last().filter(|master| !master.is_deposed)?.directory.as_ref()
    }

    pub fn start_master(&mut self) {
        let forgets_expulsions = self.lacks(Sabotage::ExpulsionsForgotten);
        let Disk { durable, revision, expelled } = &mut self.disk;
        (durable.cluster, durable.epoch, *revision) = (7, durable.epoch + 1, 0);
        if forgets_expulsions {
            durable.members.append(expelled);
        }
        let config = Config {
            holder_timeout: Duration::from_secs(3),
            writer_timeout: Duration::from_secs(1),
            soft_pin: Duration::from_secs(2),
            max_objects: self.plan.max_objects,
            seed: self.random.u64(..),
            ..Config::default()
        };
        let directory = Some(Directory::new(config, self.disk.durable.clone(), self.clock()));
        self.trace(format_args!("Master({}) starts with {:?}", self.masters.len(), self.disk.durable));
        self.masters.push(Master { directory, is_deposed: false, trouble: Trouble::default(), evictions: 0 });
        self.checker.change_master();
        self.tick_master(self.masters.len() - 1);
    }

    pub fn kill_master(&mut self, master: usize) {
        self.trace(format_args!("Master({master}) dies"));
        self.masters[master].directory.take().inspect(|directory| directory.check());
        for link in 0..self.links.len() {
            if self.links[link].master == master {
                self.cut(link);
                self.close_at_master(link);
            }
        }
    }

    pub fn tick_master(&mut self, master: usize) {
        if self.masters[master].directory.is_some() {
            let is_checked = self.random.u8(..8) == 0;
            self.drive(master, |directory, now| {
                directory.tick(now);
                is_checked.then(|| directory.check());
            });
            self.after(TICK, Event::Tick(Node::Master(master)));
        }
    }

    pub fn master_receives(&mut self, master: usize, link: usize, message: Option<ToMaster>) {
        let Some(message) = message else {
            if let Node::Holder(holder) = self.links[link].caller {
                self.holders[holder].suspect_until = self.holders[holder].suspect_until.max(self.now);
            }
            self.close_at_master(link);
            return self.drive(master, |directory, now| directory.closed(now, link as u64));
        };
        if let Node::Holder(holder) = self.links[link].caller {
            self.hear_holder(master, holder, &message);
        }
        if !self.is_gagged(link) {
            self.drive(master, |directory, now| directory.receive(now, link as u64, message));
        }
    }

    fn is_gagged(&self, link: usize) -> bool {
        let link = &self.links[link];
        let is_deposed = self.masters[link.master].is_deposed;
        is_deposed && matches!(link.caller, Node::Client(_)) && !self.lacks(Sabotage::DeposedMasterAnswers)
    }

    /// A write lands unless a later master has begun, even if its own master has died meanwhile.
    pub fn save(&mut self, master: usize, revision: u64, durable: Durable) {
        if durable.epoch != self.disk.durable.epoch || revision < self.disk.revision {
            return;
        }
        self.trace(format_args!("Master({master}) has saved {durable:?}"));
        self.disk.revision = revision;
        for member in std::mem::replace(&mut self.disk.durable, durable).members {
            if !self.disk.durable.members.contains(&member) {
                self.note_expulsion(member.id);
                self.disk.expelled.push(member);
            }
        }
        self.drive(master, |directory, now| directory.persisted(now, revision));
    }

    fn drive(&mut self, master: usize, call: impl FnOnce(&mut Directory, Duration)) {
        let now = self.clock();
        let Master { directory: Some(directory), evictions, .. } = &mut self.masters[master] else { return };
        call(directory, now);
        let actions: Vec<_> = std::iter::from_fn(|| directory.poll()).collect();
        let is_drop = |command: &Command| matches!(command, Command::Drop { .. });
        let may_follow_eviction = |action: &Action| match action {
            Action::Send(_, FromMaster::Commands { commands, .. }) => commands.iter().any(is_drop),
            Action::Send(_, message) => matches!(message, FromMaster::Answer { .. }),
            _ => false,
        };
        if !self.plan.is_roomy && actions.iter().any(may_follow_eviction) {
            let count = directory.status().evictions;
            if std::mem::replace(evictions, count) != count {
                self.checker.evict();
            }
        }
        actions.into_iter().for_each(|action| self.act(master, action));
    }

    fn act(&mut self, master: usize, action: Action) {
        match action {
            Action::Send(link, _) if self.is_gagged(link as usize) => {}
            Action::Send(link, message) => {
                let mut issued = None;
                if let FromMaster::Commands { before, commands } = &message {
                    commands.iter().for_each(|command| self.note_command(command));
                    issued = Some(before + commands.len() as u64).filter(|_| !commands.is_empty());
                }
                self.send_down(link as usize, Some(message));
                if let Some(issued) = issued.filter(|_| self.lacks(Sabotage::AppliedTakenForGranted)) {
                    self.drive(master, |directory, now| directory.receive(now, link, ToMaster::Applied(issued)));
                }
            }
            Action::Close(link) => {
                self.close_at_master(link as usize);
                self.send_down(link as usize, None);
            }
            Action::Persist(revision, durable) => {
                self.judge_expulsions(master, &durable);
                let longest = if self.random.u8(..5) == 0 { SECOND } else { 10 * MILLISECOND };
                let delay = self.random.u64(..longest);
                self.after(delay, Event::Saved { master, revision, durable });
            }
        }
    }
}
