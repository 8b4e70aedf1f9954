//! Both sides' memory, in cells that say where they belong and who made them.

use polyrail_proto::RegionId;
use polyrail_proto::wire::Rights;

/// The bytes that one cell stands for. Every range is whole cells.
pub const CELL: u64 = 512;
pub const REGION_BYTES: u64 = 2048 * CELL;

/// Names a transfer among all of one run, in order of submission.
pub type Token = usize;

/// A cell of the target's memory: its region and offset.
pub type Place = (RegionId, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// A read's destination before anything has landed.
    Blank,
    /// What a region held when it was registered.
    Original,
    /// This cell of this write's source.
    Written(Token, usize),
    /// What the caller put in this write's source after it had ended.
    Reused(Token),
    /// What the owner put in a region after deregistering it.
    Freed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub place: Place,
    pub content: Content,
}

pub struct Region {
    pub rights: Rights,
    pub registered: bool,
    pub cells: Vec<Content>,
    /// The word that atomics work on, kept apart from the cells.
    pub word: u64,
}

#[derive(Default)]
pub struct Memory {
    /// Each transfer has a local buffer of its own.
    pub buffers: Vec<Vec<Cell>>,
    /// Each incarnation's regions. Their ids start over, as addresses would.
    pub regions: Vec<Vec<Region>>,
}

/// The local address of a cell of a transfer's buffer.
pub fn address(token: Token, cell: usize) -> u64 {
    ((token as u64) << 32) + cell as u64 * CELL
}

/// The inverse of [`address`].
pub fn locate(address: u64) -> (Token, usize) {
    ((address >> 32) as Token, ((address & 0xffff_ffff) / CELL) as usize)
}

/// The start of each cell in a range.
pub fn cells(start: u64, len: u64) -> impl Iterator<Item = u64> {
    assert!(len.is_multiple_of(CELL), "a slice was cut to {len} bytes, which no lane should be given");
    (start..start + len).step_by(CELL as usize)
}

impl Memory {
    pub fn local(&self, address: u64) -> Cell {
        let (token, cell) = locate(address);
        self.buffers[token][cell]
    }

    pub fn remote(&self, incarnation: usize, place @ (region, offset): Place) -> Cell {
        Cell { place, content: self.regions[incarnation][region as usize].cells[(offset / CELL) as usize] }
    }

    pub fn register(&mut self, incarnation: usize, rights: Rights) {
        let cells = vec![Content::Original; (REGION_BYTES / CELL) as usize];
        self.regions[incarnation].push(Region { rights, registered: true, cells, word: 0 });
    }

    pub fn deregister(&mut self, incarnation: usize, region: usize) {
        let region = &mut self.regions[incarnation][region];
        region.registered = false;
        region.cells.fill(Content::Freed);
    }
}
