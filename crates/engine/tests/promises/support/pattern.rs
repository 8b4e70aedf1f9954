//! Bytes that depend on a seed and an offset, so that a dropped, stale or misplaced slice shows.

use std::sync::LazyLock;

/// A prime, so that no power-of-two slip in an offset goes unseen.
const PERIOD: usize = 1_048_573;

/// Copying from one pool keeps patterns fast in a debug build.
static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut pool = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut pool);
    pool
});

/// `len` bytes of the pattern `seed`, from its offset `from`, expected at offset `at` of a buffer.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Piece {
    pub at: usize,
    pub seed: u64,
    pub from: usize,
    pub len: usize,
}

impl Piece {
    pub fn whole(seed: u64, len: usize) -> Piece {
        Piece { at: 0, seed, from: 0, len }
    }

    /// Its bytes as runs, each with its offset in the buffer.
    pub(super) fn runs(self) -> impl Iterator<Item = (usize, &'static [u8])> {
        let first = self.seed as usize % PERIOD * 7919 + self.from;
        let mut given = 0;
        std::iter::from_fn(move || {
            let rest = &POOL[(first + given) % PERIOD..];
            let run = (self.at + given, &rest[..rest.len().min(self.len - given)]);
            given += run.1.len();
            (!run.1.is_empty()).then_some(run)
        })
    }

    pub fn paint(self, bytes: &mut [u8]) {
        self.runs().for_each(|(at, run)| bytes[at..at + run.len()].copy_from_slice(run));
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Piece::whole(seed, len).paint(&mut bytes);
    bytes
}
