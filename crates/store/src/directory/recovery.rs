//! Rebuilding the index from the holders' reports. Nothing is dropped until all have reported or been expelled.

use super::catalog::{Object, Piece};
use super::pool::Standing;
use super::space::Space;
use super::{Directory, HolderId, Map, MountId, NONE, ObjectId};
use crate::limits::MAX_PIECES_PER_HOLDER;
use crate::wire::{Command, Record};

impl Directory {
    /// Returns whether the records make sense.
    pub(super) fn take_records(&mut self, id: HolderId, records: Vec<Record>) -> bool {
        let mounts = self.mounts_by_id(id);
        self.catalog.holders[id].awaited
            && records
                .into_iter()
                .all(|record| mounts.get(&record.mount).is_some_and(|on| self.take_record(*on, record)))
    }

    fn take_record(&mut self, mount: MountId, record: Record) -> bool {
        let Record { slot, stamp, key, version, size, replicas, pin, replica, start, len, offset, .. } = record;
        let holder = self.catalog.mounts[mount].holder;
        let fits = Space::is_inside(self.catalog.mounts[mount].state.len, offset, len);
        if !fits || stamp == 0 || slot as usize >= MAX_PIECES_PER_HOLDER || len > size || start > size - len {
            return false;
        }
        let slots = &mut self.catalog.holders[holder].slots;
        slots.resize(slots.len().max(slot as usize + 1), NONE);
        if slots[slot as usize] != NONE {
            // An earlier attempt at this report brought it.
            return true;
        }
        let current = self.catalog.find(&key);
        let known = current.filter(|id| self.catalog.object(*id).version == version);
        let object = known.or_else(|| self.strays.get(&version).copied()).unwrap_or_else(|| {
            let mut object = Object::new(key, size, replicas, pin);
            object.version = version;
            let id = self.catalog.add_object(object);
            if current.is_none() && len == size {
                self.catalog.enter(id);
            } else {
                self.strays.insert(version, id);
            }
            id
        });
        let mount = mount as u32;
        let piece = Piece { offset, start, len, mount, slot, stamp, object, next: NONE, replica, recorded: true };
        self.catalog.holders[holder].slots[slot as usize] = self.catalog.add_piece(piece);
        true
    }

    pub(super) fn end_report(&mut self, id: HolderId, last_stamp: u32) {
        let holder = &mut self.catalog.holders[id];
        let mut extents = Map::<u32, Vec<_>>::default();
        for piece in holder.pieces().map(|piece| &self.catalog.pieces[piece as usize]) {
            extents.entry(piece.mount).or_default().push((piece.offset, piece.len));
        }
        for on in holder.mounts.clone() {
            let mount = &mut self.catalog.mounts[on];
            let Some(space) = Space::around(mount.state.len, extents.remove(&(on as u32)).unwrap_or_default()) else {
                return self.expel(id, "the pieces in its report overlap");
            };
            mount.space = space;
            holder.issue(Command::Accepted { mount: mount.state.id });
        }
        let slots = (0..holder.slots.len() as u32).rev();
        holder.free_slots = slots.filter(|slot| holder.slots[*slot as usize] == NONE).collect();
        (holder.standing, holder.awaited, holder.last_stamp) = (Standing::Serving, false, last_stamp);
        self.copying.look_again = true;
        if self.recovering {
            self.promote_strays();
            self.retry_parked();
        }
    }

    pub(super) fn stray_if_broken(&mut self, id: ObjectId) {
        if self.catalog.count_replicas(id) == 0 {
            self.catalog.unindex(id);
            self.strays.insert(self.catalog.object(id).version, id);
        }
    }

    /// Gives each key its highest version that is whole.
    fn promote_strays(&mut self) {
        for (version, id) in std::mem::take(&mut self.strays) {
            let current = self.catalog.find(&self.catalog.object(id).key);
            let current = current.map(|current| (self.catalog.object(current).version, current));
            if self.catalog.count_replicas(id) == 0 || current.is_some_and(|(current, _)| current > version) {
                self.strays.insert(version, id);
                continue;
            }
            if let Some((version, older)) = current {
                self.catalog.unindex(older);
                self.strays.insert(version, older);
            }
            self.catalog.enter(id);
        }
    }

    pub(super) fn finish_recovery(&mut self) {
        if !self.recovering || self.now < self.adopt_until || self.catalog.holders.iter().any(|(_, it)| it.awaited) {
            return;
        }
        self.promote_strays();
        std::mem::take(&mut self.strays).into_values().for_each(|id| self.catalog.discard(id));
        for id in 0..self.catalog.objects.capacity() {
            if self.catalog.objects.contains(id) {
                self.catalog.prune(id as ObjectId);
            }
        }
        (self.recovering, self.copying.look_again) = (false, true);
        let (objects, holders) = (self.catalog.index.len(), self.catalog.holders.len());
        log::info!("epoch {} serves {objects} objects from {holders} holders", self.epoch);
    }
}
