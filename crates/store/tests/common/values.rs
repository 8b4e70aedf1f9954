//! Values that differ with their key, their generation and their offset.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

const CHUNK: usize = 4093;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// Copied from random places in a block of noise, which is quick even in a debug build.
pub fn value(key: &str, generation: u64, len: usize) -> Vec<u8> {
    let mut hasher = DefaultHasher::new();
    (key, generation).hash(&mut hasher);
    let (mut random, mut bytes) = (fastrand::Rng::with_seed(hasher.finish()), vec![0; len]);
    for chunk in bytes.chunks_mut(CHUNK) {
        chunk.copy_from_slice(&NOISE[random.usize(..NOISE.len() - CHUNK)..][..chunk.len()]);
    }
    bytes
}
