//! Waits and tests on this PE's own words.

use std::cell::Cell;
use std::cmp::Ordering;
use std::ffi::c_int;

use super::element;
use crate::call::Site;
use crate::job::Job;
use crate::memory::{Address, Span};

/// Whether `ordering` satisfies one of the header's comparisons, which have been checked.
#[inline]
fn satisfies(comparison: c_int, ordering: Ordering) -> bool {
    match comparison {
        1 => ordering.is_eq(),
        2 => ordering.is_ne(),
        3 => ordering.is_gt(),
        4 => ordering.is_ge(),
        5 => ordering.is_lt(),
        _ => ordering.is_le(),
    }
}

/// Words, and what each is to be compared with.
struct Watch {
    job: &'static Job,
    call: Site,
    words: Span,
    count: usize,
    /// Null, or non-zero for each word that is left out.
    status: *const c_int,
    comparison: c_int,
    /// One for all, or one for each.
    values: Span,
}

impl Watch {
    #[inline]
    fn new(
        call: Site,
        words: Address,
        count: usize,
        status: *const c_int,
        comparison: c_int,
        values: Address,
        each: bool,
    ) -> Self {
        let (job, len) = (Job::of(call), call.bytes(count));
        check(job, call, words.span(len), call.size, comparison);
        let values = values.span(if each { len } else { call.size });
        Self { job, call, words: words.span(len), count, status, comparison, values }
    }

    #[inline]
    fn includes(&self, index: usize) -> bool {
        self.status.is_null() || element(self.status, index) == 0
    }

    fn is_empty(&self) -> bool {
        !(0..self.count).any(|index| self.includes(index))
    }

    #[inline]
    fn holds(&self, index: usize) -> bool {
        let size = self.call.size;
        let load = |span: Span, index: usize| span.part(index * size, size).load_integer(self.call.is_signed);
        let value = load(self.values, if self.values.len() > size { index } else { 0 });
        satisfies(self.comparison, load(self.words, index).cmp(&value))
    }

    /// Waits for `look` to find something, or tests once whether it does.
    #[inline]
    fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        if !self.call.nbi {
            return Some(self.job.wait_for(look));
        }
        look().or_else(|| {
            self.job.send_unsent();
            self.job.polled();
            None
        })
    }
}

#[inline]
fn check(job: &Job, call: Site, words: Span, width: usize, comparison: c_int) {
    if !(1..=6).contains(&comparison) {
        call.fail(format_args!("{comparison} is not one of the SHMEM_CMP_ comparisons"));
    } else if words.len() > 0 {
        job.space.locate_words(call, words, width, false);
    }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_all(
    call: Site,
    words: Address,
    count: usize,
    status: *const c_int,
    cmp: c_int,
    values: Address,
    each: bool,
) -> bool {
    let watch = Watch::new(call, words, count, status, cmp, values, each);
    (0..count).all(|index| !watch.includes(index) || watch.until(|| watch.holds(index).then_some(())).is_some())
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_any(
    call: Site,
    words: Address,
    count: usize,
    status: *const c_int,
    cmp: c_int,
    values: Address,
    each: bool,
) -> usize {
    thread_local!(static SEED: Cell<u64> = const { Cell::new(0) });
    let watch = Watch::new(call, words, count, status, cmp, values, each);
    if watch.is_empty() {
        return usize::MAX;
    }
    // A series of calls must come to every word that holds, whatever other calls lie between them.
    SEED.set(SEED.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
    let first = (SEED.get() >> 32) as usize % count;
    watch
        .until(|| (first..count).chain(0..first).find(|at| watch.includes(*at) && watch.holds(*at)))
        .unwrap_or(usize::MAX)
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_some(
    call: Site,
    words: Address,
    count: usize,
    indices: Address,
    status: *const c_int,
    cmp: c_int,
    values: Address,
    each: bool,
) -> usize {
    let (watch, indices) = (Watch::new(call, words, count, status, cmp, values, each), indices.span(8 * count));
    let look = || {
        let holding = (0..count).filter(|at| watch.includes(*at) && watch.holds(*at)).enumerate();
        let found = holding.inspect(|(nth, at)| indices.part(8 * nth, 8).store_word(*at as u64)).count();
        (found > 0).then_some(found)
    };
    if watch.is_empty() { 0 } else { watch.until(look).unwrap_or(0) }
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_signal_fetch(call: Site, word: Address) -> u64 {
    let job = Job::of(call);
    job.space.locate_words(call, word.span(8), 8, false);
    job.polled();
    word.span(8).load_integer(false) as u64
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_signal_wait_until(call: Site, word: Address, comparison: c_int, value: u64) -> u64 {
    let (job, word) = (Job::of(call), word.span(8));
    check(job, call, word, 8, comparison);
    job.wait_for(|| Some(word.load_integer(false) as u64).filter(|seen| satisfies(comparison, seen.cmp(&value))))
}
