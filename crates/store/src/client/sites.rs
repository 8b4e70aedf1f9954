//! The mounts that one connection has been told of, and which holders have failed it lately.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use polyrail::{Card, Engine, Peer, RemoteRegion};

use super::Context;
use crate::object::covers;
use crate::wire::{self, Piece};
use crate::{Error, ErrorKind, Result};

/// How long a holder that failed is used only when no other will do.
const SHUN: Duration = Duration::from_secs(3);

pub struct Site {
    pub told: wire::Site,
    pub peer: Peer,
    pub stamps: RemoteRegion,
    pub data: RemoteRegion,
    pub window: RemoteRegion,
    /// The last transfer with it succeeded, so the next that does is no news.
    pub works: Cell<bool>,
}

/// How a holder failed.
#[derive(Clone)]
pub enum Trouble {
    /// A descriptor was out of date, which the master will soon put right.
    Stale,
    /// It went silent, and may only be slow.
    Stalled,
    /// It is dead, or will not have us.
    Refused(Error),
}

#[derive(Default)]
pub struct Sites {
    /// Our own address, when a site was last described.
    pub host: String,
    known: HashMap<u32, Result<Site>, foldhash::fast::FixedState>,
    /// Keeps the lanes open to holders that are about to be described again.
    retired: Vec<Peer>,
    shunned: Vec<(String, Trouble, Instant)>,
}

impl Site {
    fn new(engine: &Engine, told: wire::Site) -> Result<Self> {
        let [stamps, data, window] = [&told.stamps, &told.data, &told.window].map(|it| RemoteRegion::from_bytes(it));
        let peer = engine.meet(&Card::from_bytes(&told.card)?)?;
        Ok(Self { told, peer, stamps: stamps?, data: data?, window: window?, works: false.into() })
    }
}

impl Sites {
    pub fn reset(&mut self) {
        if !self.known.is_empty() {
            self.retired = self.known.drain().filter_map(|(_, site)| Some(site.ok()?.peer)).collect();
        }
    }

    pub fn learn(&mut self, engine: &Engine, sites: Vec<wire::Site>) {
        if !sites.is_empty() || self.host.is_empty() {
            self.host = engine.address().ip().to_string();
        }
        self.known.extend(sites.into_iter().map(|site| (site.id, Site::new(engine, site))));
    }

    /// Learns them unless one differs from what is known under its number.
    pub fn learn_if_consistent(&mut self, engine: &Engine, sites: &[wire::Site]) -> bool {
        let agrees = |site: &wire::Site| self.get(site.id).map_or(true, |known| known.told == *site);
        let is_consistent = sites.iter().all(agrees);
        if is_consistent {
            self.learn(engine, sites.iter().filter(|site| self.get(site.id).is_err()).cloned().collect());
        }
        is_consistent
    }

    pub fn get(&self, id: u32) -> Result<&Site> {
        match self.known.get(&id) {
            Some(site) => site.as_ref().map_err(Clone::clone),
            None => Err(Error::new(ErrorKind::Version, "the master named a mount that it has not described")),
        }
    }

    pub fn shun(&mut self, holder: String, trouble: Trouble) {
        self.shunned.retain(|(known, ..)| *known != holder);
        self.shunned.push((holder, trouble, Instant::now()));
    }

    /// Between calls: a holder that refused may be back, and finding out costs little.
    pub fn forgive(&mut self) {
        self.shunned.retain(|(_, trouble, at)| matches!(trouble, Trouble::Stalled) && at.elapsed() < SHUN);
    }

    /// The holders not to write to.
    pub fn avoided(&self) -> Vec<String> {
        self.shunned
            .iter()
            .filter(|(_, trouble, _)| !matches!(trouble, Trouble::Stale))
            .map(|it| it.0.clone())
            .take(crate::limits::MAX_KEYS_PER_REQUEST)
            .collect()
    }

    /// No other holder has room. Gives those that stalled another chance, and fails if there are none.
    pub fn relent(&mut self) -> Result<()> {
        let stalled = self.shunned.extract_if(.., |(_, trouble, _)| matches!(trouble, Trouble::Stalled)).count();
        match self.shunned.iter().find(|(_, trouble, _)| matches!(trouble, Trouble::Refused(_))) {
            Some((_, Trouble::Refused(error), _)) if stalled == 0 => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// The best replica that has these bytes: one that works, then the nearest, then by `salt`. `None`: ask again.
    pub fn choose<'p>(
        &self,
        context: &Context,
        pieces: &'p [Piece],
        start: u64,
        len: u64,
        salt: u64,
    ) -> Result<Option<&'p [Piece]>> {
        let replicas = || pieces.chunk_by(|a, b| a.replica == b.replica);
        let (count, mut best, mut refusal) = (replicas().count() as u64, None, None);
        'replicas: for (replica, index) in replicas().zip(0..) {
            if !covers(replica.iter().map(|piece| (piece.start, piece.len)), start, start + len) {
                continue;
            }
            let mut worst = (false, false, false, false);
            for piece in replica.iter().filter(|_| count > 1 || !self.shunned.is_empty()) {
                let site = &self.get(piece.site)?.told;
                let trouble = self.shunned.iter().find(|(holder, ..)| *holder == site.holder);
                if let Some((_, Trouble::Refused(error), _)) = trouble {
                    refusal = Some(error.clone());
                    continue 'replicas;
                }
                if piece.overdue && matches!(trouble, Some((_, Trouble::Stalled, _))) {
                    let why = format!("holder {:?} answers neither the master nor this client", site.holder);
                    refusal = Some(Error::new(ErrorKind::Unreachable, why));
                    continue 'replicas;
                }
                let rank = (trouble.is_some(), piece.doubtful, site.host != self.host, site.holder != context.name);
                worst = worst.max(rank);
            }
            let rank = (worst, salt.wrapping_add(index) % count);
            if best.is_none_or(|(best, _)| rank < best) {
                best = Some((rank, replica));
            }
        }
        match (best, refusal) {
            (None, Some(error)) => Err(error),
            (best, _) => Ok(best.map(|(_, replica)| replica)),
        }
    }
}
