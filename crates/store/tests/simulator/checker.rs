//! Judges what the clients see against what they have done. It knows nothing of versions, stamps or epochs.
//!
//! A call that was never answered may take effect at any later time, or never.

use std::collections::BTreeSet;

use polyrail_lab::Violation;
use polyrail_store::internal::wire::Refusal;

/// A place in the order of everything that the checker is told.
pub type Moment = u64;
const NEVER: Moment = Moment::MAX;

#[derive(Clone, Copy)]
pub struct WriteId(usize, usize);

#[derive(Clone, Copy)]
pub struct RemoveId(usize, usize);

struct Write {
    bytes: Vec<u8>,
    replaces: bool,
    began: Moment,
    acknowledged: Moment,
    /// When it was acknowledged or first read.
    settled: Moment,
    is_refused: bool,
}

struct Remove {
    began: Moment,
    /// After this it can no longer act.
    ended: Moment,
    is_acknowledged: bool,
}

#[derive(Default)]
struct History {
    writes: Vec<Write>,
    removes: Vec<Remove>,
    /// When it last lost all the holders of some value.
    lost: Moment,
    /// When one of its values last lay on a holder that was out of the pool.
    hidden: Moment,
    /// Part of a value lay on such a holder, so the rest could be evicted whatever its pin.
    was_in_parts: bool,
}

#[derive(Default)]
pub struct Checker {
    pub violation: Option<Violation>,
    pub seen: BTreeSet<&'static str>,
    keys: Vec<History>,
    pinned_keys: usize,
    now: Moment,
    evicted: Moment,
    master_began: Moment,
    /// Changes up to here have no witness that the leader has heard, so what they ended may be seen again.
    unwitnessed: Moment,
    /// When that last ceased to be so, and up to where it was.
    was_unwitnessed: (Moment, Moment),
}

impl Checker {
    pub fn new(keys: usize, pinned_keys: usize) -> Checker {
        Checker { keys: (0..keys).map(|_| History::default()).collect(), pinned_keys, ..Checker::default() }
    }

    pub fn moment(&mut self) -> Moment {
        self.now += 1;
        self.now
    }

    pub fn see(&mut self, case: &'static str) {
        self.seen.insert(case);
    }

    pub fn fail(&mut self, promise: u8, what: String) {
        self.violation.get_or_insert(Violation { promise, what });
    }

    pub fn change_master(&mut self) {
        self.master_began = self.moment();
    }

    /// Some object without a hard pin has been evicted.
    pub fn evict(&mut self) {
        self.evicted = self.moment();
    }

    pub fn lose(&mut self, key: usize) {
        self.keys[key].lost = self.moment();
    }

    pub fn hide(&mut self, key: usize, is_in_parts: bool) {
        self.keys[key].was_in_parts |= is_in_parts;
        self.keys[key].hidden = self.moment();
    }

    pub fn set_unwitnessed(&mut self, until: Moment) {
        if until < self.unwitnessed {
            self.was_unwitnessed = (self.moment(), self.unwitnessed.max(self.was_unwitnessed.1));
        }
        self.unwitnessed = until;
    }

    pub fn begin_write(&mut self, key: usize, bytes: Vec<u8>, replaces: bool) -> WriteId {
        let write =
            Write { bytes, replaces, began: self.moment(), acknowledged: NEVER, settled: NEVER, is_refused: false };
        self.keys[key].writes.push(write);
        WriteId(key, self.keys[key].writes.len() - 1)
    }

    pub fn bytes(&self, WriteId(key, index): WriteId) -> &[u8] {
        &self.keys[key].writes[index].bytes
    }

    /// A put whose commit is refused as one to try again may have been recorded on a holder that comes back.
    pub fn end_commit(&mut self, write: WriteId, outcome: Result<(), Refusal>) {
        if outcome != Err(Refusal::Again) {
            self.end_write(write, outcome);
        }
    }

    pub fn end_write(&mut self, WriteId(key, index): WriteId, outcome: Result<(), Refusal>) {
        let now = self.moment();
        let Write { began, replaces, settled, .. } = self.keys[key].writes[index];
        if let Err(refusal) = outcome {
            self.keys[key].writes[index].is_refused = true;
            if settled != NEVER {
                self.fail(8, format!("a value of k{key} was read, and then its put was refused"));
            } else if refusal == Refusal::Exists {
                self.present(key, began, None);
            }
            return;
        }
        if !replaces {
            self.absent(key, began);
            // Of two puts that both won, the earlier value must have gone in between.
            let winners = self.keys[key].writes.iter().filter(|write| !write.replaces && write.acknowledged != NEVER);
            let first = winners.map(|write| write.began).max().map(|other| other.min(began));
            if first.is_some_and(|first| self.keys[key].hidden < first && !self.may_be_gone(key, first)) {
                self.fail(9, format!("two puts of k{key} both came first"));
            }
        }
        let write = &mut self.keys[key].writes[index];
        (write.acknowledged, write.settled) = (now, settled.min(now));
    }

    pub fn begin_remove(&mut self, key: usize) -> RemoveId {
        let remove = Remove { began: self.moment(), ended: NEVER, is_acknowledged: false };
        self.keys[key].removes.push(remove);
        RemoveId(key, self.keys[key].removes.len() - 1)
    }

    /// A remove that finds nothing is as final as one that does.
    pub fn answer_remove(&mut self, id @ RemoveId(key, index): RemoveId, has_found: bool) {
        let began = self.keys[key].removes[index].began;
        if has_found {
            self.present(key, began, None);
        } else {
            // It is no excuse for its own miss.
            self.keys[key].removes[index].ended = 0;
            self.absent(key, began);
        }
        self.end_remove(id, true);
    }

    pub fn end_remove(&mut self, RemoveId(key, index): RemoveId, is_acknowledged: bool) {
        let ended = self.moment();
        let remove = &mut self.keys[key].removes[index];
        (remove.ended, remove.is_acknowledged) = (ended, is_acknowledged);
    }

    /// A get that began at `began` has returned these bytes.
    pub fn got(&mut self, key: usize, began: Moment, bytes: &[u8]) {
        let (now, cutoff) = (self.moment(), self.cutoff(key, began));
        let mut alike: Vec<_> = self.keys[key].writes.iter_mut().filter(|write| write.bytes == bytes).collect();
        if alike.is_empty() {
            self.fail(8, format!("a get of k{key} returned {} bytes that nobody put", bytes.len()));
        } else if alike.iter().all(|write| write.is_refused) {
            self.fail(8, format!("a get of k{key} returned a value whose put was refused"));
        } else if alike.iter().all(|write| write.is_refused || write.settled < cutoff) {
            self.fail(8, format!("a get of k{key} returned a value that had been removed or replaced"));
        } else if let [write] = &mut alike[..] {
            write.settled = write.settled.min(now);
            if write.began < self.master_began {
                let is_acknowledged = write.acknowledged != NEVER;
                self.see(if is_acknowledged {
                    "a value that outlived its master"
                } else {
                    "a value that was never acknowledged"
                });
            }
        }
    }

    /// A call that began at `began` has found the key, with this size if it says.
    pub fn present(&mut self, key: usize, began: Moment, size: Option<u64>) {
        let cutoff = self.cutoff(key, began);
        let mut current = self.keys[key].writes.iter().filter(|write| !write.is_refused && write.settled >= cutoff);
        if !current.any(|write| size.is_none_or(|size| size == write.bytes.len() as u64)) {
            self.fail(8, format!("k{key} was found (size {size:?}), though that had been removed or replaced"));
        }
    }

    /// A call that began at `began` has not found the key.
    pub fn absent(&mut self, key: usize, began: Moment) {
        let earlier = self.keys[key].writes.iter().filter(|write| write.acknowledged < began);
        let put = earlier.map(|write| write.began).max();
        if self.keys[key].hidden < began && put.is_some_and(|put| !self.may_be_gone(key, put)) {
            self.fail(9, format!("k{key} is missing, though it was not removed or evicted and has a holder"));
        }
    }

    /// Whatever had settled before this was removed or replaced before `began`.
    fn cutoff(&self, key: usize, began: Moment) -> Moment {
        let History { writes, removes, .. } = &self.keys[key];
        let writes = writes.iter().filter(|write| write.acknowledged < began).map(|write| write.began);
        let removes = removes.iter().filter(|it| it.is_acknowledged && it.ended < began).map(|remove| remove.began);
        let (ceased, until) = self.was_unwitnessed;
        let unwitnessed = if began < ceased { until.max(self.unwitnessed) } else { self.unwitnessed };
        writes.chain(removes).filter(|change| *change > unwitnessed).max().unwrap_or(0)
    }

    fn may_be_gone(&mut self, key: usize, put: Moment) -> bool {
        if self.keys[key].removes.iter().any(|remove| remove.ended > put) {
            return true;
        } else if self.keys[key].lost > put {
            self.see("a miss after all holders were lost");
        } else if self.evicted > put && (key >= self.pinned_keys || self.keys[key].was_in_parts) {
            self.see("a miss after an eviction");
        } else {
            return false;
        }
        true
    }
}
