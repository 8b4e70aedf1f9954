//! The endpoints that one endpoint is connected to. Lanes to the same one share the connection.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use super::library::{Endpoint, PeerId, Traits};

const IDLE: Duration = Duration::from_secs(10);
const MOST_SPENT: usize = 4096;

struct Peer {
    address: Vec<u8>,
    /// Its lanes, and the operations that they have under way or left behind.
    users: usize,
    unused_since: Instant,
    failed: bool,
    answered: bool,
}

pub(super) struct Peers {
    /// As in [`Traits`].
    reconnects: bool,
    recovers: bool,
    peers: HashMap<PeerId, Peer>,
    /// Where it does not recover, the addresses that once worked and then failed.
    spent: VecDeque<Vec<u8>>,
}

impl Peers {
    pub fn new(&Traits { reconnects, recovers, .. }: &Traits) -> Self {
        Self { reconnects, recovers, peers: HashMap::new(), spent: VecDeque::new() }
    }

    /// Counts one more user of the peer at this address. `None` if only a new endpoint can reach it.
    pub fn meet(&mut self, endpoint: &mut dyn Endpoint, address: &[u8]) -> io::Result<Option<PeerId>> {
        let known = self.peers.iter().find(|(_, peer)| !peer.failed && peer.address == address).map(|(id, _)| *id);
        let id = match known {
            Some(id) => id,
            None if self.spent.iter().any(|spent| spent == address) => return Ok(None),
            // Such a library would give the failed connection again.
            None if self.reconnects && self.peers.values().any(|peer| peer.address == address) => return Ok(None),
            None => endpoint.connect(address)?,
        };
        let (address, unused_since) = (address.to_vec(), Instant::now());
        self.peers.entry(id).or_insert(Peer { address, users: 0, unused_since, failed: false, answered: false });
        self.hold(id);
        self.sweep(endpoint);
        Ok(Some(id))
    }

    pub fn hold(&mut self, id: PeerId) {
        self.peers.entry(id).and_modify(|peer| peer.users += 1);
    }

    /// Counts one user fewer, and notes whether that one `heard` from the peer.
    pub fn release(&mut self, endpoint: &mut dyn Endpoint, id: PeerId, heard: bool) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        peer.users -= 1;
        peer.answered |= heard;
        if peer.users == 0 {
            peer.unused_since = Instant::now();
            self.sweep(endpoint);
        }
    }

    pub fn fail(&mut self, endpoint: &mut dyn Endpoint, id: PeerId, heard: bool) {
        let Some(peer) = self.peers.get_mut(&id).filter(|peer| !peer.failed && !self.recovers) else { return };
        peer.failed = true;
        if peer.answered || heard {
            self.spent.truncate(MOST_SPENT);
            self.spent.push_front(peer.address.clone());
        }
        self.sweep(endpoint);
    }

    fn sweep(&mut self, endpoint: &mut dyn Endpoint) {
        self.peers.retain(|id, peer| {
            let gone = peer.users == 0 && (peer.failed || (self.reconnects && peer.unused_since.elapsed() > IDLE));
            if gone {
                endpoint.disconnect(*id);
            }
            !gone
        });
    }
}
