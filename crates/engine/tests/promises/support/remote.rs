//! An engine in another process.

use std::ops::Deref;
use std::process::ExitStatus;

use polyrail::{Card, Engine, Peer, RemoteRegion, Transfer};
use polyrail_lab::{Host, Node};

use super::{Buffer, Medium, Memory, Piece, Setup};

/// What a node keeps between calls.
#[derive(Default)]
pub struct Site {
    pub transfers: Vec<Transfer>,
    pub peers: Vec<Peer>,
    pub buffers: Vec<Buffer>,
    pub engine: Option<Engine>,
}

impl Site {
    pub fn engine(&self) -> &Engine {
        self.engine.as_ref().expect("no engine was started")
    }

    pub fn meet(&mut self, card: &[u8]) -> Peer {
        let peer = self.engine().meet(&Card::from_bytes(card).unwrap()).unwrap();
        self.peers.push(peer.clone());
        peer
    }

    /// Keeps `buffer`, and returns what [`Remote::adopt`] takes.
    pub fn keep(&mut self, buffer: Buffer) -> (usize, Vec<u8>) {
        let descriptor = buffer.descriptor().to_bytes();
        self.buffers.push(buffer);
        (self.buffers.len() - 1, descriptor)
    }
}

/// A node with a running engine. Dropping it kills the process.
pub struct Remote {
    node: Node<Site>,
    pub address: String,
    pub card: Card,
}

impl Remote {
    pub fn local(setup: &Setup) -> Remote {
        Remote::start_in(Node::local(), setup)
    }

    pub fn on(host: &Host) -> Remote {
        Remote::start_in(Node::on(host), &Setup::on(host))
    }

    pub fn start_in(node: Node<Site>, setup: &Setup) -> Remote {
        let (address, card) = node.call(setup.clone(), |site, setup| {
            let engine = site.engine.insert(setup.start());
            (engine.address().to_string(), engine.card().to_bytes())
        });
        Remote { node, address, card: Card::from_bytes(&card).unwrap() }
    }

    pub fn buffer(&self, memory: Memory, len: usize, seed: u64) -> Far<'_> {
        self.adopt(self.call((memory, len, seed), |site, (memory, len, seed)| {
            site.keep(Buffer::new(site.engine(), memory, len, seed))
        }))
    }

    /// `count` 64-bit words of zero.
    pub fn words(&self, memory: Memory, count: usize) -> Far<'_> {
        let takes_atomics = memory != Memory::Caller || Medium::current() == Medium::Host;
        let words = self.buffer(if takes_atomics { memory } else { Memory::Mmap }, count * 8, 0);
        self.call(words.index, |site, index| {
            let buffer = &site.buffers[index];
            buffer.write_from(0, &vec![0; buffer.len()]).unwrap();
        });
        words
    }

    pub fn adopt(&self, (index, descriptor): (usize, Vec<u8>)) -> Far<'_> {
        Far { owner: self, index, descriptor: RemoteRegion::from_bytes(&descriptor).unwrap() }
    }

    /// Takes every notification that has arrived.
    pub fn messages(&self) -> Vec<Vec<u8>> {
        self.call((), |site, ()| {
            std::iter::from_fn(|| site.engine().try_notification().unwrap()).map(|note| note.message).collect()
        })
    }

    #[track_caller]
    pub fn wait(self) -> ExitStatus {
        self.node.wait()
    }
}

impl Deref for Remote {
    type Target = Node<Site>;

    fn deref(&self) -> &Node<Site> {
        &self.node
    }
}

/// A buffer of a [`Remote`], inspected by its owner and not through a transfer.
pub struct Far<'a> {
    owner: &'a Remote,
    pub index: usize,
    pub descriptor: RemoteRegion,
}

impl Far<'_> {
    pub fn fill(&self, seed: u64) {
        self.owner.call((self.index, seed), |site, (index, seed)| site.buffers[index].fill(seed));
    }

    pub fn has(&self, piece: Piece) -> bool {
        self.owner.call((self.index, piece), |site, (index, piece)| site.buffers[index].has(piece))
    }

    #[track_caller]
    pub fn assert_holds(&self, seed: u64) {
        self.owner.call((self.index, seed), |site, (index, seed)| site.buffers[index].assert_holds(seed));
    }

    #[track_caller]
    pub fn assert_pieces(&self, background: u64, pieces: &[Piece]) {
        self.owner.call((self.index, background, pieces.to_vec()), |site, (index, background, pieces)| {
            site.buffers[index].assert_pieces(background, pieces);
        });
    }

    pub fn word(&self, offset: usize) -> u64 {
        self.owner.call((self.index, offset), |site, (index, offset)| site.buffers[index].word(offset))
    }

    #[track_caller]
    pub fn revoke(&self) {
        self.owner.call(self.index, |site, index| site.buffers[index].revoke());
    }
}

impl Deref for Far<'_> {
    type Target = RemoteRegion;

    fn deref(&self) -> &RemoteRegion {
        &self.descriptor
    }
}
