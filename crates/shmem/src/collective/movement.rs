//! The collectives that only move data.

use super::circle::{Circle, NEVER_LENT, Sink};
use super::{Group, position};
use crate::call::Site;
use crate::context::Context;
use crate::job::Job;
use crate::memory::Span;

impl Group {
    /// Sends the root's `data` into everyone else's.
    pub fn broadcast(&self, job: &Job, call: Site, root: usize, data: Span) {
        let Some(layers) = &self.layers else { return self.whole(job, call).broadcast(root, data) };
        // The root stands in for its host's leader.
        let root = self.members[root];
        let or_root = |pe: &u32| if job.hosts[*pe as usize] == job.hosts[root as usize] { root } else { *pe };
        let leaders: Vec<_> = layers.leaders.iter().map(or_root).collect();
        for pes in [&leaders, &layers.local] {
            if let Some(circle) = self.part(job, call, pes) {
                circle.broadcast(position(pes, root as usize).unwrap_or(0), data);
            }
        }
    }

    /// Where each member's part of a collect begins, and where the last ends.
    pub fn share_lengths(&self, job: &Job, call: Site, len: usize) -> Vec<usize> {
        let mut bounds = vec![0; self.members.len() + 1];
        bounds[self.rank + 1] = len;
        self.gather(job, call, Span::of_mut(&mut bounds[1..]), |rank| rank * size_of::<usize>());
        (1..bounds.len()).for_each(|at| bounds[at] = bounds[at].saturating_add(bounds[at - 1]));
        bounds
    }

    /// Fills `all`, in which each member has its own part, from `bound(rank)` on.
    /// After each step a PE has twice as many parts, beginning with its own and wrapping around.
    pub fn gather(&self, job: &Job, call: Site, all: Span, bound: impl Fn(usize) -> usize) {
        let (circle, len) = (self.whole(job, call), self.members.len());
        let parts = |first: usize, end: usize| all.part(bound(first), bound(end) - bound(first));
        let run = |first: usize, count: usize| {
            [parts(first, (first + count).min(len)), parts(0, (first + count).saturating_sub(len))]
        };
        for distance in (0..).map(|step| 1 << step).take_while(|distance| *distance < len) {
            let (to, from) = ((self.rank + len - distance) % len, (self.rank + distance) % len);
            let count = distance.min(len - distance);
            for (ours, theirs) in run(self.rank, count).into_iter().zip(run(from, count)) {
                match (ours.len(), theirs.len()) {
                    (0, 0) => {}
                    (_, 0) => circle.send(to, ours),
                    (0, _) => circle.receive(from, Sink::Store(theirs)),
                    _ => circle.exchange(to, ours, from, Sink::Store(theirs)),
                }
            }
        }
    }

    /// Has `put` send each member its share, between two barriers.
    pub fn all_to_all(&self, job: &Job, call: Site, mut put: impl FnMut(&Context, usize, usize)) {
        let (context, len) = (Context::of_world(), self.members.len());
        self.sync(job, call);
        // Each begins with another, so that none is everybody's target at once.
        for rank in (1..=len).map(|distance| (self.rank + distance) % len) {
            put(&context, rank, self.members[rank] as usize);
        }
        context.quiet(job);
        self.sync(job, call);
    }
}

impl Circle<'_> {
    /// A parent leaves only when its children have entered. Otherwise a root could run ahead without limit, and fill
    /// their memory with letters.
    fn broadcast(&self, root: usize, data: Span) {
        let (parent, children) = self.tree(root);
        parent.inspect(|parent| self.answer(*parent));
        if data.len() <= NEVER_LENT {
            self.spread(root, data);
            children.for_each(|child| self.await_answer(child));
        } else {
            // The answer that ends a loan must not be confused with this one, so this one is taken first.
            children.for_each(|child| self.await_answer(child));
            self.spread(root, data);
        }
    }
}
