//! The record of the changes that absent members have missed.

use std::collections::BTreeMap;

use super::pattern::Pattern;
use crate::Version;
use crate::directory::ids::Map;
use crate::wire::{Change, Keys};

/// A pattern counts as one more change for each this many bytes of its text.
const BYTES_PER_CHANGE: usize = 32;

pub struct Entry {
    pub change: Change,
    /// Its place in the order in which holders are sent the record.
    pub position: u64,
    /// A holder brought it, so it is safe there whether or not this master saves it.
    pub is_inherited: bool,
}

/// The highest `before` and `at` among the changes to the same keys.
#[derive(Clone, Copy, Default)]
struct Latest {
    before: Version,
    at: Version,
}

impl Latest {
    fn raise(&mut self, change: &Change) {
        self.before = self.before.max(change.before);
        self.at = self.at.max(change.at);
    }

    fn ends(&self, version: Version, since: Version) -> bool {
        version < self.before && since <= self.at
    }
}

#[derive(Default)]
pub struct Changes {
    entries: Vec<Entry>,
    /// That of the last entry, or later.
    pub position: u64,
    /// The size of all entries, and of those that are not inherited, in changes to one key.
    pub weight: usize,
    pub own_weight: usize,
    keys: Map<u64, Latest>,
    /// They outlast their entries, for the members whose keys the master still knows.
    patterns: BTreeMap<String, (Pattern, Latest)>,
}

fn weight(change: &Change) -> usize {
    match &change.keys {
        Keys::Hash(_) => 1,
        Keys::Pattern(text) => 1 + text.len() / BYTES_PER_CHANGE,
    }
}

impl Changes {
    pub fn bytes(&self) -> usize {
        self.entries.capacity() * size_of::<Entry>() + self.keys.capacity() * size_of::<(u64, Latest)>()
    }

    pub fn add(&mut self, change: Change, is_inherited: bool) {
        match &change.keys {
            Keys::Hash(hash) => self.keys.entry(*hash).or_default().raise(&change),
            Keys::Pattern(text) => {
                if !self.patterns.contains_key(text) {
                    // A master records only what it has run, so only a faulty holder could bring anything else.
                    let Ok(pattern) = Pattern::new(text) else { return };
                    self.patterns.insert(text.clone(), (pattern, Latest::default()));
                }
                self.patterns.entry(text.clone()).and_modify(|(_, latest)| latest.raise(&change));
            }
        }
        self.position += 1;
        self.weight += weight(&change);
        if !is_inherited {
            self.own_weight += weight(&change);
        }
        self.entries.push(Entry { change, position: self.position, is_inherited });
    }

    /// Whether the record says as much already, to every member that has been absent since `since` or longer.
    pub fn covers(&self, keys: &Keys, before: Version, since: Version) -> bool {
        let latest = match keys {
            Keys::Hash(hash) => self.keys.get(hash),
            Keys::Pattern(text) => self.patterns.get(text).map(|(_, latest)| latest),
        };
        latest.is_some_and(|latest| before <= latest.before && since <= latest.at)
    }

    /// The version before which the values of a key have ended, apart from patterns.
    pub fn ended_before(&self, hash: u64) -> Version {
        self.keys.get(&hash).map(|latest| latest.before).unwrap_or_default()
    }

    /// Whether a change that was recorded from `since` on has ended this value. Adds what that cost to `steps`.
    pub fn ends(&self, key: &str, hash: u64, version: Version, since: Version, steps: &mut u64) -> bool {
        let mut patterns = self.patterns.values().filter(|(_, latest)| latest.ends(version, since));
        self.keys.get(&hash).is_some_and(|latest| latest.ends(version, since))
            || patterns.any(|(pattern, _)| pattern.matches(key, steps))
    }

    pub fn after(&self, position: u64) -> &[Entry] {
        &self.entries[self.entries.partition_point(|entry| entry.position <= position)..]
    }

    /// When the middle entry was recorded.
    pub fn median(&self) -> Version {
        let mut times: Vec<_> = self.entries.iter().map(|entry| entry.change.at).collect();
        let middle = times.len() / 2;
        *times.select_nth_unstable(middle).1
    }

    /// When the latest of the patterns beyond the newest `most` was recorded.
    pub fn excess_patterns_until(&self, most: usize) -> Option<Version> {
        let excess = self.patterns.len().checked_sub(most + 1)?;
        let mut times: Vec<_> = self.patterns.values().map(|(_, latest)| latest.at).collect();
        Some(*times.select_nth_unstable(excess).1)
    }

    pub fn count_patterns(&self) -> usize {
        self.patterns.len()
    }

    /// Forgets the entries that were recorded before one version, and the patterns before another.
    pub fn trim(&mut self, entries_before: Version, patterns_before: Version) {
        self.entries.retain(|entry| entry.change.at >= entries_before);
        self.entries.shrink_to(2 * self.entries.len());
        self.keys.retain(|_, latest| latest.at >= entries_before);
        self.keys.shrink_to(2 * self.keys.len());
        self.patterns.retain(|_, (_, latest)| latest.at >= patterns_before);
        self.weight = self.entries.iter().map(|entry| weight(&entry.change)).sum();
        self.own_weight = self.entries.iter().filter(|it| !it.is_inherited).map(|it| weight(&it.change)).sum();
    }
}
