//! Once the faults have ceased, the store must mend itself, answer for every key, and be left with nothing.

use polyrail_store::Status;

use crate::faults::LONGEST_FAULT;
use crate::world::{SECOND, World};

impl World {
    pub fn check_ending(&mut self) {
        self.run_until(self.now + LONGEST_FAULT + 3 * SECOND, |_| false);
        // An operator restarts each holder that the master cannot vouch for.
        for id in 0..self.holders.len() {
            if self.holders[id].is_alive && self.holders[id].is_refused {
                self.end_holder(id, false);
                self.start_holder(self.holders[id].name);
            }
        }
        self.expect("the store mends itself", World::is_mended);

        let keys: Vec<_> = (0..self.plan.keys).collect();
        self.hang_up_client(0);
        let answered = self.clients[0].gets_answered + keys.len();
        self.begin_get(0, keys.clone());
        self.expect("every key gives a value or a miss", |world| world.clients[0].gets_answered == answered);

        self.begin_remove(0, keys, false);
        self.expect("removing everything leaves nothing", |world| {
            let is_empty = |status: Status| (status.objects, status.used, status.pieces) == (0, 0, 0);
            let mut holders = world.holders.iter().filter(|holder| holder.is_alive);
            world.leader().is_some_and(|leader| is_empty(leader.status()))
                && holders.all(|it| it.ledger.records().count() == 0 && it.memory.stamps.values().all(|it| *it == 0))
        });
        self.leader().inspect(|leader| leader.check());
    }

    fn expect(&mut self, what: &str, condition: impl FnMut(&World) -> bool) {
        if !self.run_until(self.now + 60 * SECOND, condition) {
            self.trace(format_args!("{:#?}", self.leader().map(|leader| leader.status())));
            self.checker.fail(7, format!("waited in vain until {what}"));
        }
    }

    fn is_mended(&self) -> bool {
        let Some(status) = self.leader().map(|leader| leader.status()) else { return false };
        let alive = || self.holders.iter().filter(|holder| holder.is_alive);
        let lending = alive().filter(|holder| !holder.memory.mounts.is_empty()).count();
        let has_room_for_replicas = self.plan.is_roomy && lending >= self.plan.most_replicas.into();
        let capacity: usize = alive().flat_map(|it| it.memory.mounts.values()).map(|mount| mount.bytes.len()).sum();
        (!status.recovering && status.reserved == 0 && status.capacity == capacity as u64)
            && (status.holders.len() == alive().count() && status.holders.iter().all(|holder| holder.responsive))
            && alive().all(|it| self.is_member(it) && it.memory.mounts.values().all(|mount| !mount.is_draining))
            && self.clients.iter().all(|client| client.call.is_none())
            && (status.under_replicated == 0 || !has_room_for_replicas)
    }
}
