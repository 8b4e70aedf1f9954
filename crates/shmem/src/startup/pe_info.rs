//! The second exchange: how to reach each PE's engine and memory.

use std::io;

use polyrail::{Card, RemoteRegion};
use serde::{Deserialize, Serialize};

use super::Exchanges;
use crate::memory::{MemoryHandle, executable};

/// How to reach a PE.
pub struct PeInfo {
    pub card: Card,
    pub control: MemoryHandle,
    /// The heap, and then the executable's segments if they are symmetric with ours.
    pub segments: Vec<(RemoteRegion, MemoryHandle)>,
}

/// A [`PeInfo`] as it travels, with the engine's types in the engine's own encoding.
#[derive(Serialize, Deserialize)]
struct Published {
    card: Vec<u8>,
    control: MemoryHandle,
    segments: Vec<(Vec<u8>, MemoryHandle)>,
    /// The fingerprint of its executable.
    program: Vec<u64>,
}

/// Returns every PE's, ours included.
pub fn exchange_pe_info(exchanges: &Exchanges, ours: &PeInfo) -> io::Result<Vec<PeInfo>> {
    let (_, pes) = exchanges.launcher.position();
    let published = Published {
        card: ours.card.to_bytes(),
        control: ours.control,
        segments: ours.segments.iter().map(|(region, handle)| (region.to_bytes(), *handle)).collect(),
        program: executable::fingerprint(),
    };
    let mut all = Vec::new();
    for theirs in exchanges.exchange("memory", &published, 0..pes)? {
        let mut info = PeInfo::decode(&theirs).map_err(io::Error::other)?;
        // A PE that runs another program has other variables, so only its heap is symmetric with ours.
        if theirs.program != published.program || !info.segment_lens().eq(ours.segment_lens()) {
            info.segments.truncate(1);
        }
        all.push(info);
    }
    Ok(all)
}

impl PeInfo {
    fn decode(published: &Published) -> polyrail::Result<Self> {
        let mut segments = Vec::new();
        for (region, handle) in &published.segments {
            segments.push((RemoteRegion::from_bytes(region)?, *handle));
        }
        Ok(Self { card: Card::from_bytes(&published.card)?, control: published.control, segments })
    }

    fn segment_lens(&self) -> impl Iterator<Item = u64> {
        self.segments.iter().map(|(region, _)| region.len())
    }
}
