//! Emptying mounts: pinned objects first and then the hottest, in rounds over all that is left.

use super::copying::PAUSE;
use crate::directory::eviction::policy::Rank;
use crate::directory::ids::{MountId, ObjectId};
use crate::directory::state::catalog::ObjectState;
use crate::directory::state::pool::{Hold, Needs};
use crate::directory::state::term::Directory;
use crate::wire::{Command, Placement, Refusal, Response};
use crate::{Pin, Unmounted};

/// How many rounds may move nothing before a drain gives up on what might still work.
const MOST_IDLE_ROUNDS: u32 = 40;

impl Directory {
    /// Answers a request from outside the holder.
    pub(crate) fn drain_holder(&mut self, name: &str, begin: bool, needs: &mut Needs) -> Response {
        let mut holders = self.catalog.holders.iter_mut();
        let Some((id, holder)) = holders.find(|(_, it)| it.name == name && it.departure.is_none()) else {
            return Response::Invalid(format!("no holder in the pool is named {name:?}"));
        };
        if !holder.is_present() {
            return Response::Invalid(format!("holder {name:?} is still joining the pool"));
        } else if begin {
            // It goes through the holder, so that the next master hears of it too.
            needs.add(id, holder.issue(Command::Drain));
            return Response::Drained(None);
        }
        let mut total = Unmounted::default();
        for mount in holder.mounts.iter().map(|mount| &self.catalog.mounts[*mount]).filter(|it| it.is_draining()) {
            let Some(outcome) = &mount.drain.outcome else { return Response::Drained(None) };
            total.add(outcome.clone());
        }
        Response::Drained(Some(total))
    }

    pub(crate) fn advance_drains(&mut self) {
        if !self.copying.may_be_draining {
            return;
        }
        let draining = self.catalog.mounts.iter().filter(|(_, it)| it.is_draining() && it.drain.outcome.is_none());
        let draining: Vec<_> = draining.map(|(id, mount)| (id, mount.holder)).collect();
        self.copying.may_be_draining = !draining.is_empty();
        let mut moving = Vec::new();
        for (mount, holder) in draining {
            let holder = &self.catalog.holders[holder];
            if holder.is_present() && holder.departure.is_none() && self.plan_drain(mount) {
                moving.push(mount);
            }
        }
        self.start_moves(&moving);
    }

    /// Begins a round or ends the drain, if it is time to. Returns whether the drain goes on.
    fn plan_drain(&mut self, on: MountId) -> bool {
        let mount = &self.catalog.mounts[on];
        let drain = &mount.drain;
        let is_between_rounds = drain.queue.is_empty() && drain.tasks == 0 && mount.bytes(Hold::Passing) == 0;
        let is_hopeless = drain.idle_rounds >= if drain.hopeful { MOST_IDLE_ROUNDS } else { 1 };
        let is_cut_short = mount.state.drain.is_some_and(|request| request.is_cut_short);
        if is_cut_short || (is_between_rounds && (mount.used() == 0 || is_hopeless)) {
            self.finish_drain(on);
            return false;
        }
        if is_between_rounds && self.now >= drain.next_round {
            let queue = self.objects_on(on).into_iter().map(|id| (id, self.catalog.object(id).version)).collect();
            let drain = &mut self.catalog.mounts[on].drain;
            drain.queue = queue;
            drain.hopeful = false;
            drain.next_round = self.now + PAUSE;
            drain.idle_rounds += 1;
        }
        true
    }

    /// Takes the most valuable object of all the mounts each time, since they may share the room and the link.
    fn start_moves(&mut self, mounts: &[MountId]) {
        let mut choices = None;
        while self.copying.has_room() {
            let next_value = |on: &MountId| {
                let (id, version) = *self.catalog.mounts[*on].drain.queue.last()?;
                // One that has gone since is taken at once, to be passed over.
                let is_gone = !self.catalog.is_current(id, version);
                Some(((is_gone, (!is_gone).then(|| self.value(id))), *on))
            };
            let Some((_, on)) = mounts.iter().filter_map(next_value).max() else { return };
            let Some((id, version)) = self.catalog.mounts[on].drain.queue.pop() else { return };
            if self.copying.busy.contains(&version) {
                self.catalog.mounts[on].drain.idle_rounds = 0;
            } else if self.catalog.is_current(id, version) {
                let holder = self.catalog.mounts[on].holder;
                choices.take_if(|(chosen_for, _)| *chosen_for != holder);
                let (_, choices) = choices.get_or_insert_with(|| {
                    let prefer = vec![self.catalog.holders[holder].name.clone()];
                    (holder, self.choices(&Placement { prefer, ..Placement::default() }))
                });
                match self.start_move(choices, id, on) {
                    Ok(()) => {}
                    Err(Refusal::Again) => self.catalog.mounts[on].drain.hopeful = true,
                    Err(_) if self.catalog.object(id).pin == Pin::None => {}
                    Err(_) => _ = self.catalog.mounts[on].drain.too_large.insert(version),
                }
            }
        }
    }

    /// The higher is moved first.
    fn value(&self, id: ObjectId) -> (u8, Option<Rank>) {
        let object = self.catalog.object(id);
        (object.pin as u8, object.is_evictable().then(|| self.catalog.policy.rank(id)))
    }

    /// The most valuable last.
    fn objects_on(&self, on: MountId) -> Vec<ObjectId> {
        let pieces = self.catalog.holders[self.catalog.mounts[on].holder].pieces().map(|id| self.catalog.piece(id));
        let objects = pieces.filter(|piece| piece.mount as usize == on).map(|piece| piece.object);
        let mut objects: Vec<_> =
            objects.filter(|id| self.catalog.object(*id).state != ObjectState::Reserved).collect();
        objects.sort_by_cached_key(|id| (self.value(*id), *id));
        objects.dedup();
        objects
    }

    fn finish_drain(&mut self, on: MountId) {
        let drain = &self.catalog.mounts[on].drain;
        let mut outcome = Unmounted { moved: drain.moved, ..Unmounted::default() };
        // What lies on a mount that has been given up is as good as gone, and was reported with it.
        let is_given_up = |mount: u32| self.catalog.mounts[mount as usize].drain.outcome.is_some();
        let survives = |id, without: Option<MountId>| {
            let stays = |mount: u32| !is_given_up(mount) && Some(mount as usize) != without;
            !self.catalog.whole_replicas(id, |_, piece| stays(piece.mount)).is_empty()
        };
        let mut room = self.room_for_pins();
        for id in self.objects_on(on).into_iter().rev() {
            let object = self.catalog.object(id);
            if !object.is_indexed() || (survives(id, None) && !survives(id, Some(on))) {
                let is_under_way = self.copying.busy.contains(&object.version);
                let fits = object.size <= room && !drain.too_large.contains(&object.version);
                if fits && !is_under_way {
                    room -= object.size;
                }
                outcome.lose(&object.key, object.pin, is_under_way || fits);
            }
        }

        self.counters.lost_in_drains += outcome.lost;
        let mount = &mut self.catalog.mounts[on];
        let holder = &mut self.catalog.holders[mount.holder];
        if outcome.lost > 0 {
            let Unmounted { lost, lost_pinned, .. } = outcome;
            // The holder logs every loss itself.
            let level = if lost_pinned > 0 { log::Level::Warn } else { log::Level::Info };
            log::log!(
                level,
                "the drain of holder {:?} leaves {lost} objects behind, {lost_pinned} of them pinned",
                holder.name
            );
        }
        mount.drain.queue = Vec::new();
        mount.drain.outcome = Some(outcome.clone());
        let number = mount.state.drain.map_or(0, |request| request.number);
        holder.issue(Command::Drained { mount: mount.state.id, number, outcome });
    }
}
