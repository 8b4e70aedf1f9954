//! Which object to evict next.
//!
//! Objects stand in one queue for each count of hits, least recently used first. Time is measured in bytes used. The
//! next to go is the head whose last use, plus a bonus for its hits, is earliest. So an object that has proved useful
//! outlasts a scan, yet ages out in the end. A key that returns soon after its eviction gets its count back.

use std::time::Duration;

use super::ghosts::Ghosts;
use super::{NONE, ObjectId};

/// The bonus of each queue, in halves of the pool's capacity: about 2 × capacity × √hits.
const BONUS: [u64; 4] = [0, 4, 6, 7];
const MOST_HITS: u8 = BONUS.len() as u8 - 1;
const GHOSTS_PER_OBJECT: usize = 4;

/// The queue of soft pins, whose times are in milliseconds.
const SOFT: usize = BONUS.len();

#[derive(Clone, Copy, Default)]
struct Node {
    older: ObjectId,
    newer: ObjectId,
    used_at: u64,
    hits: u8,
    soft: bool,
}

impl Node {
    fn queue(&self) -> usize {
        if self.soft { SOFT } else { usize::from(self.hits) }
    }
}

/// Every call takes constant time.
pub struct Policy {
    nodes: Vec<Node>,
    oldest: [ObjectId; SOFT + 1],
    newest: [ObjectId; SOFT + 1],
    len: usize,
    clock: u64,
    ghosts: Ghosts,
    /// The pool's size in bytes.
    pub capacity: u64,
    pub now: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            oldest: [NONE; _],
            newest: [NONE; _],
            len: 0,
            clock: 0,
            ghosts: Ghosts::default(),
            capacity: 0,
            now: Duration::ZERO,
        }
    }
}

impl Policy {
    pub fn bytes(&self) -> usize {
        self.nodes.len() * size_of::<Node>() + self.ghosts.bytes()
    }

    /// Takes in an object that has `weight` bytes in all its replicas.
    pub fn insert(&mut self, id: ObjectId, hash: u64, weight: u64, soft: bool) {
        if self.nodes.len() <= id as usize {
            self.nodes.resize(id as usize + 1, Node::default());
        }
        let hits = self.ghosts.take(hash).map_or(0, |hits| MOST_HITS.min(hits + 1));
        self.nodes[id as usize] = Node { hits, soft, ..Node::default() };
        self.len += 1;
        self.clock += weight;
        self.link(id);
    }

    /// The object has been read.
    pub fn hit(&mut self, id: ObjectId, weight: u64) {
        self.unlink(id);
        let node = &mut self.nodes[id as usize];
        node.hits = MOST_HITS.min(node.hits + 1);
        self.clock += weight;
        self.link(id);
    }

    /// The object is about to be read.
    pub fn refresh(&mut self, id: ObjectId) {
        self.unlink(id);
        self.link(id);
    }

    pub fn remove(&mut self, id: ObjectId) {
        self.unlink(id);
        self.len -= 1;
    }

    /// Keeps the hits of an object that is about to be evicted or replaced, in case its key returns.
    pub fn remember(&mut self, id: ObjectId, hash: u64) {
        self.ghosts.add(hash, self.nodes[id as usize].hits, GHOSTS_PER_OBJECT * self.len);
    }

    /// Makes ordinary objects of a bounded number of the soft pins that have gone unused for `lapse`.
    pub fn lapse_soft_pins(&mut self, lapse: Duration) {
        let Some(before) = self.now.checked_sub(lapse) else { return };
        for _ in 0..1 << 14 {
            let id = self.oldest[SOFT];
            if id == NONE || self.nodes[id as usize].used_at > before.as_millis() as u64 {
                return;
            }
            self.unlink(id);
            self.nodes[id as usize].soft = false;
            self.link(id);
        }
    }

    /// The lower goes first.
    pub fn rank(&self, id: ObjectId) -> (bool, u64) {
        let node = &self.nodes[id as usize];
        (node.soft, node.used_at + BONUS.get(node.queue()).map_or(0, |bonus| bonus * self.capacity / 2))
    }

    /// All objects, the next to go first.
    pub fn victims(&self) -> impl Iterator<Item = ObjectId> {
        let mut heads = self.oldest;
        std::iter::from_fn(move || {
            let head = heads.iter_mut().filter(|id| **id != NONE).min_by_key(|id| self.rank(**id))?;
            Some(std::mem::replace(head, self.nodes[*head as usize].newer))
        })
    }

    fn link(&mut self, id: ObjectId) {
        let node = &mut self.nodes[id as usize];
        let queue = node.queue();
        let older = std::mem::replace(&mut self.newest[queue], id);
        (node.older, node.newer) = (older, NONE);
        node.used_at = if node.soft { self.now.as_millis() as u64 } else { self.clock };
        match older {
            NONE => self.oldest[queue] = id,
            _ => self.nodes[older as usize].newer = id,
        }
    }

    fn unlink(&mut self, id: ObjectId) {
        let node = self.nodes[id as usize];
        match node.older {
            NONE => self.oldest[node.queue()] = node.newer,
            older => self.nodes[older as usize].newer = node.newer,
        }
        match node.newer {
            NONE => self.newest[node.queue()] = node.older,
            newer => self.nodes[newer as usize].older = node.older,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// A pool of ten objects of one byte, each its own key.
    struct Pool(Policy, BTreeSet<ObjectId>);

    fn hash(id: ObjectId) -> u64 {
        u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    impl Pool {
        fn new() -> Self {
            Self(Policy { capacity: 10, ..Policy::default() }, BTreeSet::new())
        }

        fn put(&mut self, id: ObjectId, soft: bool) {
            if self.1.len() == 10 {
                let victim = self.0.victims().next().unwrap();
                self.0.remember(victim, hash(victim));
                self.0.remove(victim);
                self.1.remove(&victim);
            }
            self.0.insert(id, hash(id), 1, soft);
            self.1.insert(id);
        }

        fn scan(&mut self, ids: std::ops::Range<ObjectId>) {
            ids.for_each(|id| self.put(id, false));
        }
    }

    #[test]
    fn unread_objects_go_in_order_of_use() {
        let mut pool = Pool::new();
        pool.scan(0..4);
        pool.0.refresh(1);
        assert_eq!(pool.0.victims().collect::<Vec<_>>(), [0, 2, 3, 1]);
    }

    #[test]
    fn a_read_object_outlasts_a_scan_but_not_for_ever() {
        let mut pool = Pool::new();
        pool.scan(0..10);
        pool.0.hit(0, 1);
        pool.scan(10..30);
        assert!(pool.1.contains(&0));
        pool.scan(30..70);
        assert!(!pool.1.contains(&0));
    }

    #[test]
    fn only_a_key_that_returns_soon_counts_as_used() {
        for (gap, kept) in [(20, true), (100, false)] {
            let mut pool = Pool::new();
            pool.scan(0..gap);
            pool.put(0, false);
            pool.scan(200..215);
            assert_eq!(pool.1.contains(&0), kept);
        }
    }

    #[test]
    fn a_soft_pin_goes_last_until_it_lapses() {
        let mut pool = Pool::new();
        pool.put(0, true);
        for (seconds, kept) in [(59, true), (60, false)] {
            pool.0.now = Duration::from_secs(seconds.into());
            pool.0.lapse_soft_pins(Duration::from_secs(60));
            pool.scan(seconds * 100..seconds * 100 + 100);
            assert_eq!(pool.1.contains(&0), kept);
        }
    }
}
