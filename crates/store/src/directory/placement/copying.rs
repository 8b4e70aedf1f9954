//! Copying pieces, to rebuild a lost replica or to move one. The holder that gets the bytes fetches them.

use std::time::Duration;

use super::choosing::{Choices, Demand};
use crate::Pin;
use crate::directory::eviction::policy::Rank;
use crate::directory::ids::{HolderId, MountId, ObjectId, Set};
use crate::directory::state::catalog::Object;
use crate::directory::state::pool::Needs;
use crate::directory::state::tasks::Task;
use crate::directory::state::term::Directory;
use crate::wire::{Command, Fetch, Placement, Refusal};

/// The pause before what has failed is tried again.
pub const PAUSE: Duration = Duration::from_millis(200);

impl Directory {
    pub(crate) fn advance_copying(&mut self) {
        let recorded = self.copying.recording.extract_if(.., |(_, needs)| needs.are_applied(&self.catalog.holders));
        recorded.collect::<Vec<_>>().into_iter().for_each(|(task, _)| self.finish_move(&task));
        self.advance_drains();
        self.rebuild_replicas();
    }

    fn rebuild_replicas(&mut self) {
        let copying = &mut self.copying;
        if self.catalog.short == 0 {
            copying.cursor = None;
        } else if copying.cursor.is_none() && copying.look_again && self.now >= copying.next_search {
            copying.cursor = Some(0);
            copying.look_again = false;
        }
        let mut choices = None;
        while let Some(at) = self.copying.cursor.filter(|_| self.copying.allowance > 0 && self.copying.has_room()) {
            self.copying.allowance -= 1;
            self.copying.cursor = Some(at + 1).filter(|next| *next < self.catalog.objects.capacity());
            self.copying.next_search = self.now + PAUSE;
            let Some(object) = self.catalog.objects.get(at).filter(|object| object.short) else { continue };
            if self.copying.busy.contains(&object.version) {
                continue;
            }
            let (id, size) = (at as ObjectId, object.size);
            let Some(replica) = self.catalog.unused_replica(id) else { continue };
            let choices = choices.get_or_insert_with(|| self.choices(&Placement::default()));
            let refusal = self.start_task(choices, id, replica, &[(0, size)], None).err();
            self.copying.look_again |= refusal == Some(Refusal::Again);
        }
    }

    /// Starts to move one replica's pieces off a mount.
    pub(crate) fn start_move(&mut self, choices: &Choices, id: ObjectId, on: MountId) -> Result<(), Refusal> {
        let there = || self.catalog.pieces_of(id).filter(|(_, piece)| piece.mount as usize == on);
        let Some(replica) = there().next().map(|(_, piece)| piece.replica) else { return Ok(()) };
        let pieces = there().filter(|(_, piece)| piece.replica == replica);
        let (leaving, spans): (Vec<_>, Vec<_>) =
            pieces.map(|(id, piece)| ((id, piece.stamp), (piece.start, piece.len))).unzip();
        let evicts_below = self.catalog.object(id).is_evictable().then(|| self.catalog.policy.rank(id));
        let task = self.start_task(choices, id, replica, &spans, evicts_below)?;
        task.drains = Some(on);
        task.leaving = leaving;
        self.catalog.mounts[on].drain.tasks += 1;
        Ok(())
    }

    /// Reserves room for these spans of a replica, and has it filled.
    fn start_task(
        &mut self,
        choices: &Choices,
        source: ObjectId,
        replica: u8,
        spans: &[(u64, u64)],
        evicts_below: Option<Rank>,
    ) -> Result<&mut Task, Refusal> {
        let Object { version, replicas, .. } = *self.catalog.object(source);
        let apart_from = &self.catalog.holders_of(source, |piece| piece.replica != replica);
        let object = self.catalog.add_object(Object::new(String::new(), 0, 1, Pin::None));
        for &(start, len) in spans {
            let (replicated, spare, essential) = (replicas > 1, source, true);
            let demand = Demand { object, replica, start, len, apart_from, replicated, evicts_below, spare, essential };
            self.place(choices, demand).inspect_err(|_| self.catalog.discard(object))?;
        }
        self.copying.last_task += 1;
        let (task, targets) = (self.copying.last_task, self.catalog.describe(object, |_| true));
        for target in &targets {
            let (start, len, offset) = (target.start, target.len, target.offset);
            let overlaps = |from: u64, size: u64| len == 0 || (from < start + len && start < from + size);
            let from = self.catalog.describe(source, |piece| piece.recorded && overlaps(piece.start, piece.len));
            let mounts: std::collections::BTreeSet<_> = from.iter().map(|piece| piece.mount).collect();
            let mounts = mounts.into_iter().map(|mount| self.mount(mount)).collect();
            let mount = &self.catalog.mounts[target.mount as usize];
            let fetch = Fetch { task, mount: mount.state.id, offset, start, len, from, mounts };
            self.catalog.holders[mount.holder].issue(Command::Fetch(Box::new(fetch)));
        }
        let bytes = spans.iter().map(|(_, len)| len).sum();
        self.copying.bytes += bytes;
        self.copying.busy.insert(version);
        Ok(self.copying.tasks.entry(task).or_insert(Task {
            source,
            version,
            replica,
            reservation: object,
            holders: self.catalog.holders_of(object, |_| true),
            bytes,
            fetches: targets.len(),
            whole: true,
            drains: None,
            leaving: Vec::new(),
        }))
    }

    pub(crate) fn fetched(&mut self, id: u64, whole: bool) {
        let Some(task) = self.copying.tasks.get_mut(&id) else { return };
        task.fetches -= 1;
        task.whole &= whole;
        let Some(task) = (task.fetches == 0).then(|| self.copying.tasks.remove(&id)).flatten() else { return };
        let mut needs = Needs::default();
        let is_wanted = task.whole && self.catalog.is_current(task.source, task.version);
        if is_wanted {
            self.catalog.adopt_pieces(task.reservation, task.source);
            self.catalog.prune(task.source);
            self.catalog.record(task.source, &mut needs);
        }
        self.catalog.discard(task.reservation);
        if is_wanted {
            self.copying.recording.push((task, needs));
        } else {
            self.end_task(&task, 0);
        }
    }

    /// Drops the old pieces if the new ones, now recorded, make up for them.
    fn finish_move(&mut self, task: &Task) {
        let mut moved = 0;
        if !task.leaving.is_empty() && self.catalog.is_current(task.source, task.version) {
            let leaving: Set<_> = task.leaving.iter().copied().collect();
            let rest = self.catalog.whole_replicas(task.source, |id, piece| !leaving.contains(&(id, piece.stamp)));
            if rest.contains(&task.replica) {
                self.catalog.release(task.source, |id, piece| leaving.contains(&(id, piece.stamp)));
                moved = leaving.len() as u64;
            }
        }
        self.end_task(task, moved);
    }

    fn end_task(&mut self, task: &Task, moved: u64) {
        self.copying.bytes -= task.bytes;
        self.copying.busy.remove(&task.version);
        if self.catalog.is_current(task.source, task.version) {
            // A holder may have returned with the same replica meanwhile.
            self.drop_surplus(task.source);
            self.copying.look_again |= self.catalog.object(task.source).short;
        }
        if let Some(drain) = task.drains.map(|mount| &mut self.catalog.mounts[mount].drain) {
            drain.tasks -= 1;
            drain.moved += moved;
            drain.hopeful |= moved == 0;
            drain.idle_rounds = if moved > 0 { 0 } else { drain.idle_rounds };
        }
    }

    /// What a holder was fetching is never reported once its connection has gone, and may still be landing.
    pub(crate) fn abandon_fetches(&mut self, holder: HolderId) {
        let tasks = self.copying.tasks.extract_if(.., |_, task| task.holders.contains(&holder));
        let tasks: Vec<_> = tasks.map(|(_, task)| task).collect();
        self.catalog.fence(tasks.iter().map(|task| task.reservation));
        for task in tasks {
            self.catalog.discard(task.reservation);
            self.end_task(&task, 0);
        }
    }
}
