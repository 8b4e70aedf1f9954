//! What must outlive a master, and when it is saved.

use serde::{Deserialize, Serialize};

use super::{Action, Directory};
use crate::Version;
use crate::wire::{Change, Member};

/// All that must outlive a master.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Durable {
    /// A random number, chosen by the master that began with no state.
    pub cluster: u64,
    /// Higher for each master.
    pub epoch: u64,
    /// The holders whose objects count.
    pub members: Vec<Member>,
    /// The last epoch in which a value was put or removed. A holder that is no member cannot learn which.
    #[serde(default)]
    pub last_changed: u64,
    /// Members that left up to here may have been taken off the list.
    #[serde(default)]
    pub forgotten: Version,
    /// What the absent members have missed.
    #[serde(default)]
    pub changes: SavedChanges,
}

/// As much of the record of changes as is worth saving with each of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedChanges {
    /// The changes themselves, while they are few.
    pub listed: Vec<Change>,
    /// Changes that were recorded up to here may be missing from the list.
    pub unlisted_until: Option<Version>,
    /// Whether the members that a new master waits for have those between them.
    pub holders_have_unlisted: bool,
}

impl Directory {
    /// Has the state saved at the end of this event, and returns the revision that it will have.
    pub(super) fn request_save(&mut self) -> u64 {
        self.must_save = true;
        self.latest_revision()
    }

    /// The revision that has everything up to now.
    pub(super) fn latest_revision(&self) -> u64 {
        self.revision + u64::from(self.must_save)
    }

    /// Has the members saved and sent to the holders, and returns the revision of the state that will have them.
    pub(super) fn members_changed(&mut self) -> u64 {
        self.record.members_revision += 1;
        self.record.is_untidy = true;
        self.request_save()
    }

    pub(super) fn members(&self) -> Vec<Member> {
        let mut members: std::collections::BTreeMap<_, _> = self.absentees.members().map(|it| (it.id, it)).collect();
        for (_, holder) in self.catalog.holders.iter().filter(|(_, holder)| holder.departure.is_none()) {
            let present = || Member { id: holder.id, name: holder.name.clone(), ..Member::default() };
            let member = members.entry(holder.id).or_insert_with(present);
            member.is_returning = member.absence.is_some();
        }
        members.into_values().collect()
    }

    pub(super) fn save_if_needed(&mut self) {
        if !std::mem::take(&mut self.must_save) {
            return;
        }
        self.revision += 1;
        self.record.saving_horizons.push_back((self.revision, self.absentees.horizon()));
        let durable = Durable {
            cluster: self.cluster,
            epoch: self.epoch,
            members: self.members(),
            last_changed: self.record.last_changed,
            forgotten: self.absentees.forgotten,
            changes: self.changes_to_save(),
        };
        self.actions.push_back(Action::Persist(self.revision, durable));
    }
}
