//! Where the ranges of a case lie in the two pools. Both ends work it out from the sizes alone.

/// Cuts each pool into slots of one size, and visits them in an order that leaps about, differently on each end.
#[derive(Clone, Copy)]
pub struct Layout {
    size: u64,
    slots: u64,
    local_leap: u64,
    remote_leap: u64,
}

impl Layout {
    /// `None` unless the pool holds at least one range.
    pub fn new(pool: u64, size: u64) -> Option<Layout> {
        let slots = pool.checked_div(size).filter(|&slots| slots > 0)?;
        // A leap with no factor in common with the slots visits each once; an irrational share of them spreads evenly.
        let leap =
            |share: f64| ((slots as f64 * share) as u64..).find(|&leap| greatest_common_divisor(leap, slots) == 1);
        Some(Layout { size, slots, local_leap: leap(5f64.sqrt() / 2.0 - 0.5)?, remote_leap: leap(2f64.sqrt() - 1.0)? })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn slots(&self) -> u64 {
        self.slots
    }

    /// The local and remote offsets of each range. They repeat only after every slot has had its turn.
    pub fn offsets(self) -> impl Iterator<Item = (u64, u64)> + Clone {
        let advance =
            move |slot: u64, leap: u64| if slot + leap >= self.slots { slot + leap - self.slots } else { slot + leap };
        let next = move |&(local, remote): &(u64, u64)| {
            Some((advance(local, self.local_leap), advance(remote, self.remote_leap)))
        };
        std::iter::successors(Some((0, 0)), next).map(move |(local, remote)| (local * self.size, remote * self.size))
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cover_every_slot_of_both_pools_once() {
        for slots in 1..300 {
            let layout = Layout::new(slots * 7 + 3, 7).unwrap();
            let (mut local, mut remote): (Vec<_>, Vec<_>) = layout.offsets().take(slots as usize).unzip();
            local.sort();
            remote.sort();
            assert_eq!(local, (0..slots).map(|slot| slot * 7).collect::<Vec<_>>());
            assert_eq!(remote, local);
        }
    }

    #[test]
    fn successive_ranges_are_far_apart_so_none_merge() {
        let offsets: Vec<_> = Layout::new(256 << 20, 4096).unwrap().offsets().take(1 << 16).collect();
        let leap = |pair: &[(u64, u64)]| pair[0].0.abs_diff(pair[1].0).min(pair[0].1.abs_diff(pair[1].1));
        assert!(offsets.windows(2).all(|pair| leap(pair) > 64 << 20));
    }
}
