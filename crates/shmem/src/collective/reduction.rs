//! Reductions and scans. Every PE gets the same bits, and gets them again in the next run with the same placement.

use super::Group;
use super::circle::{Circle, NEVER_LENT, Sink, with_room};
use crate::call::Site;
use crate::job::Job;
use crate::memory::Span;

/// Longer arrays are done piece by piece, which bounds the buffers.
const PIECE: usize = 4 << 20;

impl Group {
    /// `dest` and `source` are the same, or do not overlap.
    pub fn reduce(&self, job: &Job, call: Site, dest: Span, source: Span) {
        for (at, dest) in dest.pieces(PIECE) {
            let source = source.part(at, dest.len());
            let Some(layers) = &self.layers else {
                self.whole(job, call).reduce(dest, source);
                continue;
            };
            let local = self.part(job, call, &layers.local).expect("this PE is on its own host");
            let ours = local.reduce_to_first(dest, source);
            self.part(job, call, &layers.leaders).inspect(|leaders| leaders.reduce(dest, ours));
            local.spread(0, dest);
        }
    }

    /// Partners in a hypercube swap the sums of their halves, and the upper one adds the lower's to its result.
    pub fn scan(&self, job: &Job, call: Site, dest: Span, source: Span, inclusive: bool) {
        let (circle, mut buffers) = (self.whole(job, call), [Vec::new(), Vec::new()]);
        for (at, dest) in dest.pieces(PIECE) {
            let [total, theirs] = buffers.each_mut().map(|buffer| Span::room_in(buffer, dest.len()));
            total.copy_from(source.part(at, dest.len()));
            if inclusive {
                dest.copy_from(total)
            } else {
                dest.zero()
            }
            let bits = (0..).map(|step| 1 << step).take_while(|bit| *bit < circle.len());
            for partner in bits.map(|bit| self.rank ^ bit).filter(|partner| *partner < circle.len()) {
                circle.exchange(partner, total, partner, Sink::Store(theirs));
                call.combine(total, total, theirs);
                if partner < self.rank {
                    call.combine(dest, theirs, dest);
                }
            }
        }
    }
}

impl Circle<'_> {
    /// Reduces up a tree. Returns where this PE's share of the result is.
    fn reduce_to_first(&self, dest: Span, source: Span) -> Span {
        let (parent, children) = self.tree(0);
        let ours = children.rev().fold(source, |ours, child| {
            self.receive(child, Sink::Combine { out: dest, ours });
            dest
        });
        parent.inspect(|parent| self.send(*parent, ours));
        ours
    }

    /// A power of two of the PEs do the work. Each of the others hands its data to a neighbour, and gets the result.
    fn reduce(&self, dest: Span, mut ours: Span) {
        if self.len() == 1 {
            return dest.copy_from(ours);
        }
        let (steps, rank) = (self.len().ilog2(), self.rank);
        let spare = self.len() - (1 << steps);
        let is_paired = rank < 2 * spare;
        if is_paired && rank.is_multiple_of(2) {
            self.send(rank + 1, ours);
            return self.receive(rank + 1, Sink::Store(dest));
        } else if is_paired {
            self.receive(rank - 1, Sink::Combine { out: dest, ours });
            ours = dest;
        }
        let worker = if is_paired { rank / 2 } else { rank - spare };
        let partners =
            (0..steps).map(|step| worker ^ 1 << step).map(|it| if it < spare { 2 * it + 1 } else { it + spare });
        if dest.len() <= NEVER_LENT {
            for partner in partners {
                self.exchange(partner, ours, partner, Sink::Combine { out: dest, ours });
                ours = dest;
            }
        } else {
            self.halve_and_double(dest, ours, partners);
        }
        if is_paired {
            self.send(rank - 1, dest);
        }
    }

    /// Rabenseifner's method: reduce half with a partner, go on with that half, and swap the finished halves.
    /// Each PE sends less than twice the array, however many PEs there are.
    fn halve_and_double(&self, dest: Span, ours: Span, mut partners: impl ExactSizeIterator<Item = usize>) {
        let Some(partner) = partners.next() else { return };
        if partners.len() == 0 && !self.job.is_near(self.pes[partner] as usize) {
            // As many bytes as two exchanges of halves, in half the round trips.
            return with_room(dest, ours, |theirs| {
                self.exchange(partner, ours, partner, Sink::Store(theirs));
                self.absorb(partner, Sink::Combine { out: dest, ours }, 0, theirs);
            });
        }
        let middle = dest.len() / self.call.size / 2 * self.call.size;
        let halves = |span: Span| {
            let (low, high) = (span.part(0, middle), span.part(middle, span.len() - middle));
            if self.rank < partner { (low, high) } else { (high, low) }
        };
        let ((kept, given), (ours_kept, ours_given)) = (halves(dest), halves(ours));
        self.exchange(partner, ours_given, partner, Sink::Combine { out: kept, ours: ours_kept });
        self.halve_and_double(kept, kept, partners);
        self.exchange(partner, kept, partner, Sink::Store(given));
    }
}
