//! Ways to spoil an encoding.

use polyrail_proto::wire::{VERSION, WireError};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

/// Magic, version and length.
pub const ENVELOPE_PREFIX: usize = 10;

#[derive(Debug)]
pub struct Noise {
    edits: Vec<(Index, u8)>,
    cut: Index,
    random: Vec<u8>,
}

pub fn noise() -> impl Strategy<Value = Noise> {
    let byte = prop_oneof![any::<u8>(), Just(0), Just(0xff)];
    (vec((any::<Index>(), byte), 1..6), any::<Index>(), vec(any::<u8>(), 0..200))
        .prop_map(|(edits, cut, random)| Noise { edits, cut, random })
}

impl Noise {
    /// Runs a check on sound bytes, on them cut, mutated and continued at random, and on random bytes alone.
    pub fn assail(&self, sound: &[u8], check: fn(&[u8])) {
        let front = &sound[..self.cut.index(sound.len() + 1)];
        for bytes in [sound, front, &[front, &self.random].concat(), &self.random] {
            check(bytes);
        }
        let mut mutated = sound.to_vec();
        for (at, byte) in self.edits.iter().filter(|_| !sound.is_empty()) {
            *at.get_mut(&mut mutated) = *byte;
            check(&mutated);
        }
    }
}

/// Appends to the message in an envelope, and corrects its length.
pub fn extended(envelope: &[u8], fields: &[u8]) -> Vec<u8> {
    let body = [&envelope[ENVELOPE_PREFIX..], fields].concat();
    [&envelope[..6], &(body.len() as u32).to_le_bytes(), &body].concat()
}

pub fn with_version(envelope: &[u8], version: u16) -> Vec<u8> {
    [&envelope[..4], &version.to_le_bytes(), &envelope[6..]].concat()
}

pub fn assert_names_both_versions(message: &str, theirs: u16) {
    let numbers: Vec<u16> = message.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect();
    assert_eq!(numbers, [theirs, VERSION], "{message}");
}

pub fn is_too_large<T>(result: Result<T, WireError>) -> bool {
    matches!(result, Err(WireError::TooLarge { size, limit, .. }) if size > limit)
}
