//! What goes wrong, and what operators do meanwhile.

use crate::network::Way;
use crate::world::{Event, Node, PATIENCE, SECOND, Time, World};

pub const LONGEST_FAULT: Time = 12 * SECOND;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    MasterDies,
    MasterLosesItsState,
    MasterIsDeposed,
    MastersDiskIsFull,
    MasterPauses,
    MasterIsIsolated,
    HolderPauses,
    HolderIsIsolated,
    HolderLosesMaster,
    HolderDies,
    HolderLeaves,
    HolderLeavesWithObjects,
    HolderMounts,
    HolderDrains,
    HolderUnmounts,
    ClientPauses,
    ClientLosesMaster,
    ClientDies,
    ConnectionIsCut,
    ConnectionStalls,
}

impl Fault {
    /// The more telling are here twice.
    pub const ALL: [Fault; 25] = [
        Fault::MasterDies,
        Fault::MasterDies,
        Fault::MasterLosesItsState,
        Fault::MasterLosesItsState,
        Fault::MasterIsDeposed,
        Fault::MastersDiskIsFull,
        Fault::MasterPauses,
        Fault::MasterIsIsolated,
        Fault::HolderPauses,
        Fault::HolderIsIsolated,
        Fault::HolderLosesMaster,
        Fault::HolderLosesMaster,
        Fault::HolderDies,
        Fault::HolderLeaves,
        Fault::HolderLeavesWithObjects,
        Fault::HolderMounts,
        Fault::HolderDrains,
        Fault::HolderDrains,
        Fault::HolderUnmounts,
        Fault::ClientPauses,
        Fault::ClientLosesMaster,
        Fault::ClientDies,
        Fault::ConnectionIsCut,
        Fault::ConnectionIsCut,
        Fault::ConnectionStalls,
    ];
}

impl World {
    pub fn inject_fault(&mut self) {
        let Some(&fault) = self.random.choice(&self.plan.faults).filter(|_| !self.is_calm) else { return };
        let longest = [SECOND, SECOND, SECOND, 6 * SECOND, 6 * SECOND, LONGEST_FAULT][self.random.usize(..6)];
        let (lasting, next) = (self.random.u64(..longest), self.random.u64(..SECOND));
        self.after(next, Event::Fault);

        let master = self.leading();
        let holders: Vec<_> = (0..self.holders.len()).filter(|holder| self.holders[*holder].is_alive).collect();
        let (holder, client) = (self.random.choice(holders), self.random.usize(..self.clients.len()));
        let link =
            if self.random.bool() { self.clients[client].link } else { holder.and_then(|it| self.holders[it].link) };
        self.trace(format_args!(
            "{fault:?} for {lasting} us: master {master:?}, holder {holder:?}, client {client}, link {link:?}"
        ));

        let until = self.now + lasting;
        self.note_fault();
        match (fault, master, holder, link) {
            (Fault::MasterDies, Some(master), ..) => {
                self.kill_master(master);
                self.after(lasting / 4, Event::StartMaster);
            }
            (Fault::MasterLosesItsState, Some(master), ..) => {
                self.change_disk();
                self.kill_master(master);
                self.after(lasting / 4, Event::StartMaster);
            }
            (Fault::MastersDiskIsFull, Some(master), ..) => self.masters[master].disk_full_until = until,
            (Fault::MasterIsDeposed, Some(master), ..) => {
                if !self.plan.is_elected {
                    // Without etcd this is a second master, with a state of its own.
                    self.change_disk();
                }
                self.masters[master].is_deposed = true;
                for holder in 0..self.holders.len() {
                    if let Some(link) = self.holders[holder].link.filter(|_| self.random.u8(..4) > 0) {
                        self.suspect(holder, self.now + 3 * SECOND);
                        self.cut(link);
                    }
                }
                let is_used_again = !self.plan.is_elected && self.random.bool();
                let end = if is_used_again { Event::SwitchBack(master) } else { Event::KillMaster(master) };
                self.after(SECOND + lasting / 2, end);
                self.after(next / 4, Event::StartMaster);
            }
            (Fault::MasterPauses, Some(master), ..) => self.masters[master].trouble.paused = until,
            (Fault::MasterIsIsolated, Some(master), ..) => self.masters[master].trouble.isolated = until,
            (Fault::ClientPauses, ..) => self.clients[client].trouble.paused = until,
            (Fault::ClientLosesMaster, ..) => self.clients[client].trouble.estranged = until,
            (Fault::ClientDies, ..) => {
                self.clients[client].link.into_iter().for_each(|link| self.cut(link));
                self.hang_up_client(client);
            }
            (Fault::ConnectionIsCut | Fault::ConnectionStalls, .., Some(link)) => {
                if let Node::Holder(holder) = self.links[link].caller {
                    self.suspect(holder, until);
                }
                match (fault, self.random.bool()) {
                    (Fault::ConnectionIsCut, _) => self.cut(link),
                    (_, is_up) => self.stall(link, if is_up { Way::Up } else { Way::Down }, lasting),
                }
            }
            (_, _, Some(holder), _) => self.afflict_holder(holder, fault, lasting),
            _ => {}
        }
    }

    fn afflict_holder(&mut self, id: usize, fault: Fault, lasting: Time) {
        let (until, holder) = (self.now + lasting, &mut self.holders[id]);
        let mut mounts: Vec<_> = holder.memory.mounts.keys().copied().collect();
        self.random.shuffle(&mut mounts);
        match fault {
            Fault::HolderPauses => holder.trouble.paused = until,
            Fault::HolderIsIsolated => holder.trouble.isolated = until,
            Fault::HolderLosesMaster => holder.trouble.estranged = until,
            Fault::HolderDies | Fault::HolderLeaves => {
                let name = holder.name;
                self.end_holder(id, matches!(fault, Fault::HolderLeaves));
                return self.after(lasting, Event::StartHolder(name));
            }
            Fault::HolderLeavesWithObjects => {
                self.leave_with_objects(id);
                self.after(lasting, Event::ReturnHolder(id));
            }
            Fault::HolderMounts => return self.mount(id),
            Fault::HolderDrains | Fault::HolderUnmounts if !mounts.is_empty() => {
                if let Fault::HolderDrains = fault {
                    mounts.truncate(self.random.usize(1..=2));
                    self.drain(id, &mounts);
                } else {
                    self.unmount(id, mounts[0], false);
                }
                if self.random.bool() {
                    self.mount(id);
                }
                return;
            }
            _ => return,
        }
        self.suspect(id, until);
    }

    /// It takes a holder a while to notice and to connect again.
    pub fn suspect(&mut self, holder: usize, until: Time) {
        self.holders[holder].suspect_until = self.holders[holder].suspect_until.max(until + PATIENCE);
    }
}
