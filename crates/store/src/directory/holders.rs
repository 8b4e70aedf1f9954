//! What holders say once they have joined, and their mounts coming and going.

use std::time::Duration;

use super::catalog::{ObjectState, hash};
use super::pool::{Drain, Mount, Standing};
use super::space::Space;
use super::{COMMANDS_PER_MESSAGE, Directory, HolderId, Map, MountId, ObjectId, Set};
use crate::wire::{Command, MountState, ToMaster};

/// More than any machine can map. It keeps sums of sizes from overflowing.
const LARGEST_MOUNT: u64 = 1 << 48;

impl Directory {
    pub(super) fn hear_from(&mut self, id: HolderId) {
        self.heard_holder_at = Some(self.now);
        let holder = &mut self.catalog.holders[id];
        self.copying.look_again |= holder.late;
        holder.late = false;
        holder.overdue = false;
        holder.silence = Duration::ZERO;
        holder.blame = Duration::ZERO;
    }

    /// Returns whether the message was in place.
    pub(super) fn hear_holder(&mut self, id: HolderId, message: ToMaster) -> bool {
        self.hear_from(id);
        match (self.catalog.holders[id].standing, message) {
            (_, ToMaster::Leave { keeps_objects }) => self.leave(id, keeps_objects),
            (_, ToMaster::Renew) => {}
            (Standing::Admitting(_), _) => return false,
            (_, ToMaster::Card { host, card }) => self.set_card(id, host, card),
            (_, ToMaster::Mounts(mounts)) => return self.update_mounts(id, mounts),
            (_, ToMaster::Applied(applied)) => return self.acknowledge(id, applied),
            (_, ToMaster::Fetched { task, whole }) => self.fetched(task, whole),
            (Standing::Reporting, ToMaster::Changes(changes)) => self.take_changes(id, changes),
            (Standing::Reporting, ToMaster::Records(records)) => return self.take_records(id, records),
            (Standing::Reporting, ToMaster::Reported { last_stamp }) => self.end_report(id, last_stamp),
            _ => return false,
        }
        true
    }

    pub(super) fn set_card(&mut self, id: HolderId, host: String, card: Vec<u8>) {
        let holder = &mut self.catalog.holders[id];
        if holder.card != card && !holder.mounts.is_empty() {
            self.layout += 1;
        }
        holder.host = host;
        holder.card = card;
    }

    fn acknowledge(&mut self, id: HolderId, applied: u64) -> bool {
        let holder = &mut self.catalog.holders[id];
        while holder.applied < applied {
            let Some((command, hash)) = holder.log.pop_front() else { return false };
            holder.applied += 1;
            holder.sent = holder.sent.max(holder.applied);
            match command {
                Command::Record(record) => {
                    let piece = self.catalog.pieces.get_mut(holder.slots[record.slot as usize] as usize);
                    if let Some(piece) = piece.filter(|piece| piece.stamp == record.stamp) {
                        piece.recorded = true;
                    }
                }
                Command::Drop { .. } if holder.dying.get(&hash) == Some(&holder.applied) => {
                    holder.dying.remove(&hash);
                }
                Command::Keep { position, .. } => holder.record_kept = position,
                _ => {}
            }
        }
        holder.unapplied.retain(|(needed, ..)| applied < *needed);
        if holder.log.is_empty() {
            holder.log.shrink_to(COMMANDS_PER_MESSAGE);
            holder.dying.shrink_to(COMMANDS_PER_MESSAGE);
            holder.unapplied.shrink_to(COMMANDS_PER_MESSAGE);
        }
        true
    }

    fn update_mounts(&mut self, id: HolderId, states: Vec<MountState>) -> bool {
        let present: Set<_> = states.iter().map(|state| state.id).collect();
        if present.len() < states.len() || states.iter().any(|state| state.len > LARGEST_MOUNT) {
            return false;
        }
        let mut known = self.mounts_by_id(id);
        let gone: Vec<_> = known.extract_if(|id, _| !present.contains(id)).map(|(_, mount)| mount).collect();
        self.lose_mounts(id, &gone);
        for state in states {
            let Some(mount) = known.get(&state.id).map(|mount| &mut self.catalog.mounts[*mount]) else {
                self.add_mount(id, state);
                continue;
            };
            self.layout += u64::from(mount.state.window != state.window);
            if mount.state.drain.map(|it| it.number) != state.drain.map(|it| it.number) {
                mount.drain = Drain { tasks: mount.drain.tasks, moved: mount.drain.moved, ..Drain::default() };
            }
            mount.state = MountState { len: mount.state.len, ..state };
        }
        self.copying.look_again = true;
        self.copying.may_be_draining = true;
        true
    }

    fn add_mount(&mut self, id: HolderId, state: MountState) {
        let holder = &mut self.catalog.holders[id];
        let mut space = Space::default();
        if holder.standing == Standing::Serving {
            space = Space::around(state.len, Vec::new()).unwrap_or_default();
            holder.unaccepted.push(state.id);
        }
        self.catalog.policy.capacity += state.len;
        let drain = Drain::default();
        let mount = Mount { holder: id, state, space, held: [0; 3], drain, hits: 0, evictions: 0, last_event: 0 };
        holder.mounts.push(self.catalog.mounts.insert(mount));
        self.is_full = false;
    }

    pub(super) fn mounts_by_id(&self, holder: HolderId) -> Map<u64, MountId> {
        self.catalog.holders[holder].mounts.iter().map(|id| (self.catalog.mounts[*id].state.id, *id)).collect()
    }

    /// Forgets mounts with all that is on them, and tells their holder nothing.
    pub(super) fn lose_mounts(&mut self, holder: HolderId, mounts: &[MountId]) {
        if mounts.is_empty() {
            return;
        }
        let gone: Set<_> = mounts.iter().map(|mount| *mount as u32).collect();
        if mounts.iter().any(|mount| self.catalog.mounts[*mount].used() > 0) {
            let pieces = self.catalog.holders[holder].pieces().map(|piece| self.catalog.piece(piece));
            let mut objects: Vec<_> = pieces.filter(|piece| gone.contains(&piece.mount)).map(|it| it.object).collect();
            objects.sort_unstable();
            objects.dedup();
            objects.into_iter().for_each(|id| self.lose_pieces(id, &gone));
        }
        for mount in mounts {
            self.catalog.policy.capacity -= self.catalog.mounts.remove(*mount).state.len;
            self.copying.forget_mount(*mount);
        }
        self.catalog.holders[holder].mounts.retain(|mount| !gone.contains(&(*mount as u32)));
        self.layout += 1;
        self.copying.look_again = true;
    }

    /// Forgets an object's pieces on these mounts. What is left of it stays if a holder may yet bring the rest.
    pub(super) fn lose_pieces(&mut self, id: ObjectId, mounts: &Set<u32>) {
        self.catalog.detach(id, |_, piece| mounts.contains(&piece.mount), |_, _, _| {});
        let object = self.catalog.object(id);
        if object.state == ObjectState::Reserved {
            // The rest of a reservation may still be written, so it is looked at when it ends.
        } else if self.catalog.pieces_of(id).next().is_none() {
            self.catalog.discard(id);
        } else if !object.is_indexed() {
            // It is looked at with the objects of the holders that have the rest.
        } else if self.catalog.count_replicas(id) > 0 {
            self.catalog.prune(id);
        } else {
            self.keep_part_or_discard(id);
        }
    }

    /// For an object that has no whole replica.
    pub(super) fn keep_part_or_discard(&mut self, id: ObjectId) {
        if self.recovering || self.absentees.may_hold(hash(&self.catalog.object(id).key)) {
            self.catalog.set_state(id, ObjectState::Incomplete);
        } else {
            self.catalog.discard(id);
        }
    }

    /// Frees the incomplete objects whose other pieces can no longer return.
    pub(super) fn discard_abandoned_parts(&mut self) {
        for id in self.catalog.incomplete.clone() {
            if self.catalog.count_replicas(id) == 0 {
                self.keep_part_or_discard(id);
            }
        }
    }
}
