//! Lists of ranges that are checked once and then named by index.

use super::batch::Stride;
use super::region::Region;
use super::remote_region::RemoteRegion;
use crate::base::error::{Error, ErrorKind, Result};

mod sealed {
    use std::sync::Arc;

    use crate::memory::checks::check_local;
    use crate::memory::registered::Memory;
    use crate::{Region, RemoteRegion, Result, Rights};

    pub trait Sealed {
        /// What a list keeps of the region.
        type Kept: Clone + std::fmt::Debug + Send + Sync;

        fn keep(&self) -> Self::Kept;
        fn is(&self, kept: &Self::Kept) -> bool;
        fn check_bounds(&self, offset: u64, len: u64) -> Result<()>;
    }

    #[derive(Clone, Debug)]
    pub struct Local(pub(crate) Arc<Memory>);

    impl Sealed for Region {
        type Kept = Local;

        fn keep(&self) -> Local {
            Local(Arc::clone(&self.memory))
        }

        fn is(&self, kept: &Local) -> bool {
            Arc::ptr_eq(&self.memory, &kept.0)
        }

        fn check_bounds(&self, offset: u64, len: u64) -> Result<()> {
            check_local(&self.memory, offset, len, false).map(drop)
        }
    }

    impl Sealed for RemoteRegion {
        type Kept = Self;

        fn keep(&self) -> Self {
            self.clone()
        }

        fn is(&self, kept: &Self) -> bool {
            (self.incarnation(), self.id()) == (kept.incarnation(), kept.id())
        }

        fn check_bounds(&self, offset: u64, len: u64) -> Result<()> {
            self.check(offset, len, Rights::None)
        }
    }
}

/// [`Region`] or [`RemoteRegion`].
pub trait AnyRegion: sealed::Sealed {}

impl AnyRegion for Region {}
impl AnyRegion for RemoteRegion {}

/// One side's ranges, such as the blocks of a KV cache, for [`Batch::push_prepared`](crate::Batch::push_prepared) to
/// pick from. Evenly spaced entries take no room each. The list does not keep a local region registered.
#[derive(Debug)]
pub struct Prepared<R: AnyRegion> {
    regions: Vec<R::Kept>,
    runs: Vec<Run>,
    len: usize,
}

/// Entries `first..first + count`.
#[derive(Clone, Copy, Debug)]
struct Run {
    first: usize,
    count: usize,
    region: usize,
    at: Stride,
    len: u64,
}

impl<R: AnyRegion> Default for Prepared<R> {
    fn default() -> Self {
        Self { regions: Vec::new(), runs: Vec::new(), len: 0 }
    }
}

impl<R: AnyRegion> Prepared<R> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many entries it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds one entry.
    pub fn push(&mut self, region: &R, offset: u64, len: u64) -> Result<()> {
        self.push_strided(region, Stride { offset, step: 0 }, len, 1)
    }

    /// Adds `count` evenly spaced entries of `len` bytes each.
    pub fn push_strided(&mut self, region: &R, at: Stride, len: u64, count: usize) -> Result<()> {
        let Some(last) = count.checked_sub(1) else { return Ok(()) };
        region.check_bounds(at.at(last), len)?;
        let total =
            self.len.checked_add(count).ok_or_else(|| Error::new(ErrorKind::Limit, "the list's length overflows"))?;
        if !self.regions.last().is_some_and(|kept| region.is(kept)) {
            self.regions.push(region.keep());
        }
        let run = Run { first: self.len, count, region: self.regions.len() - 1, at, len };
        if !self.runs.last_mut().is_some_and(|last| last.absorb(run)) {
            self.runs.push(run);
        }
        self.len = total;
        Ok(())
    }

    /// An entry's region, offset and length. `hint` is the run of the last entry looked up.
    #[inline]
    pub(crate) fn get(&self, index: usize, hint: &mut usize, side: &str) -> Result<(&R::Kept, u64, u64)> {
        if index >= self.len {
            let message = format!("index {index} is past the {side} list, which has {} entries", self.len);
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        if index.wrapping_sub(self.runs[*hint].first) >= self.runs[*hint].count {
            *hint = self.runs.partition_point(|run| run.first <= index) - 1;
        }
        let run = &self.runs[*hint];
        Ok((&self.regions[run.region], run.at.at(index - run.first), run.len))
    }
}

impl Run {
    /// Takes in a single entry that continues this run.
    fn absorb(&mut self, next: Run) -> bool {
        if next.count != 1 || (next.region, next.len) != (self.region, self.len) {
            return false;
        }
        if self.count == 1 {
            self.at.step = next.at.offset.saturating_sub(self.at.offset);
        }
        let continues = self.at.at(self.count) == next.at.offset;
        self.count += usize::from(continues);
        continues
    }
}
