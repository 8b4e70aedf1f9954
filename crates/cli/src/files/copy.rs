//! The pipeline of a pull: while the oldest chunk goes to disk, the later ones keep the rails full.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use polyrail::{Engine, ErrorKind, Peer, Region, RemoteRegion, Rights, Transfer};

use super::NONE_CHANGED;
use super::manifest::Entry;
use super::output::{Output, PartialFile};
use crate::rpc::Caller;
use crate::{net, stop, text};

const CHUNK_BYTES: usize = 4 << 20;
const MOST_PIECES: usize = 4096;
const FEWEST_CHUNKS: usize = 2;
const MOST_CHUNKS: usize = 32;
/// Chunks in flight share the path, so a slow one gets fewer of them at once, and files are finished sooner.
const SLOW_CHUNK: Duration = Duration::from_secs(1);

pub struct Source {
    pub peer: Peer,
    pub rpc: Caller,
    pub entries: Vec<Entry>,
    pub regions: HashMap<u64, RemoteRegion>,
}

#[derive(Default)]
pub struct Outcome {
    pub files: usize,
    pub bytes: u64,
    /// The entries that were left out because their files changed on the server.
    pub changed: BTreeSet<usize>,
}

/// Part of a file, or all of an empty file or a folder.
struct Piece {
    entry: usize,
    file_offset: u64,
    buffer_offset: usize,
    len: usize,
}

struct Chunk {
    pieces: Vec<Piece>,
    buffer: Region,
    transfer: Transfer,
}

struct Pipeline<'a> {
    source: &'a Source,
    /// The entries yet to be requested, and how far into the first of them the requests have come.
    waiting: &'a [usize],
    requested: u64,
    output: Output,
    open_file: Option<PartialFile>,
    progress: ProgressBar,
    outcome: Outcome,
}

/// Copies the `chosen` entries, which are in manifest order.
pub fn copy(
    engine: &Engine,
    source: &Source,
    chosen: &[usize],
    output: Output,
    progress: ProgressBar,
) -> Result<Outcome> {
    let outcome = Outcome::default();
    let mut pipeline = Pipeline { source, waiting: chosen, requested: 0, output, open_file: None, progress, outcome };
    let mut in_flight = VecDeque::new();
    let mut spare_buffers = Vec::new();
    let mut window = FEWEST_CHUNKS;
    pipeline.progress.enable_steady_tick(stop::CHECK_INTERVAL);
    loop {
        while in_flight.len() < window && !pipeline.waiting.is_empty() {
            let buffer = spare_buffers.pop().map_or_else(|| engine.allocate(CHUNK_BYTES, Rights::None), Ok)?;
            let pieces = pipeline.next_pieces();
            in_flight.push_back(Chunk { transfer: pipeline.request(&pieces, &buffer)?, pieces, buffer });
        }
        let Some(mut chunk) = in_flight.pop_front() else { return Ok(pipeline.outcome) };
        pipeline.land(&mut chunk)?;
        window = if chunk.transfer.elapsed() < SLOW_CHUNK { window + 1 } else { window - 1 };
        window = window.clamp(FEWEST_CHUNKS, MOST_CHUNKS);
        pipeline.store(&chunk)?;
        spare_buffers.push(chunk.buffer);
    }
}

impl Pipeline<'_> {
    fn next_pieces(&mut self) -> Vec<Piece> {
        let mut pieces = Vec::new();
        let mut used = 0;
        while let Some((&entry, rest)) = self.waiting.split_first()
            && used < CHUNK_BYTES
            && pieces.len() < MOST_PIECES
        {
            let left = self.source.entries[entry].len() - self.requested;
            if self.outcome.changed.contains(&entry) {
                self.progress.inc(left);
                self.waiting = rest;
                self.requested = 0;
                continue;
            }
            let len = left.min((CHUNK_BYTES - used) as u64);
            pieces.push(Piece { entry, file_offset: self.requested, buffer_offset: used, len: len as usize });
            used += len as usize;
            (self.waiting, self.requested) = if len == left { (rest, 0) } else { (self.waiting, self.requested + len) };
        }
        pieces
    }

    fn request(&self, pieces: &[Piece], buffer: &Region) -> Result<Transfer> {
        let mut batch = net::patient_read()?;
        for piece in pieces.iter().filter(|piece| piece.len > 0 && !self.outcome.changed.contains(&piece.entry)) {
            let entry = &self.source.entries[piece.entry];
            let extent = entry.contents.unwrap_or_default();
            let mut push = || {
                let region = self.source.regions.get(&extent.region).context("the peer lacks its region")?;
                anyhow::Ok(batch.push(
                    buffer,
                    piece.buffer_offset,
                    region,
                    extent.offset + piece.file_offset,
                    piece.len,
                )?)
            };
            push().with_context(|| cannot_pull(entry))?;
        }
        Ok(self.source.peer.submit(&batch)?)
    }

    /// Waits for a chunk, and learns which of its files must be left out.
    fn land(&mut self, chunk: &mut Chunk) -> Result<()> {
        let entries = &self.source.entries;
        while let Err(error) = stop::wait(&chunk.transfer) {
            // One file that shrank fails the whole chunk, so it is asked for again without that file.
            let is_fault =
                error.downcast_ref::<polyrail::Error>().is_some_and(|error| error.kind() == ErrorKind::Fault);
            if !is_fault || !self.note_changes(chunk.pieces.iter())? {
                let stalled = chunk.pieces.iter().find(|piece| piece.len > 0).map(|piece| &entries[piece.entry]);
                return Err(error.context(stalled.map_or("cannot pull".into(), cannot_pull)));
            }
            let changed = &self.outcome.changed;
            let skipped = chunk.pieces.extract_if(.., |piece| changed.contains(&piece.entry));
            self.progress.inc(skipped.map(|piece| piece.len as u64).sum());
            chunk.transfer = self.request(&chunk.pieces, &chunk.buffer)?;
        }
        // Asking after a file's last piece is what proves it whole. Asking after its first only saves time.
        let is_last = |piece: &Piece| piece.file_offset + piece.len as u64 == entries[piece.entry].len();
        self.note_changes(chunk.pieces.iter().filter(|piece| piece.file_offset == 0 || is_last(piece)))?;
        Ok(())
    }

    /// Asks the server about the pieces' files, and tells whether any has changed.
    fn note_changes<'p>(&mut self, pieces: impl Iterator<Item = &'p Piece>) -> Result<bool> {
        let is_file = |piece: &&Piece| self.source.entries[piece.entry].contents.is_some();
        let files: Vec<u64> = pieces.filter(is_file).map(|piece| piece.entry as u64).collect();
        let mut unknown = files.as_slice();
        let mut any_changed = false;
        while !unknown.is_empty() {
            let answer = self.source.rpc.ask(unknown).context("cannot confirm that the files are unchanged")?;
            if answer == NONE_CHANGED {
                break;
            }
            let position =
                unknown.iter().position(|&file| file == answer).context("the peer's answer makes no sense")?;
            self.outcome.changed.insert(answer as usize);
            unknown = &unknown[position + 1..];
            any_changed = true;
        }
        Ok(any_changed)
    }

    fn store(&mut self, chunk: &Chunk) -> Result<()> {
        ensure!(chunk.transfer.test().is_some(), "a chunk is still in flight");
        // SAFETY: peers have no rights to the buffer, its one transfer has ended, and ended transfers write no more.
        let landed = unsafe { std::slice::from_raw_parts(chunk.buffer.as_ptr(), chunk.buffer.len()) };
        for piece in &chunk.pieces {
            stop::check()?;
            if !self.outcome.changed.contains(&piece.entry) {
                let entry = &self.source.entries[piece.entry];
                let bytes = &landed[piece.buffer_offset..][..piece.len];
                self.write(entry, piece.file_offset, bytes)
                    .with_context(|| format!("cannot write {}", text::path(&entry.path)))?;
            }
            self.progress.inc(piece.len as u64);
        }
        Ok(())
    }

    fn write(&mut self, entry: &Entry, offset: u64, bytes: &[u8]) -> Result<()> {
        // What is open when a new entry begins is a file that was left out.
        let continued = self.open_file.take().filter(|_| offset > 0);
        if entry.contents.is_none() {
            return self.output.make_folder(&entry.path, entry.mode);
        }
        let mut file = continued.map_or_else(|| self.output.begin_file(&entry.path, entry.mode), Ok)?;
        file.append(bytes)?;
        if offset + (bytes.len() as u64) < entry.len() {
            self.open_file = Some(file);
            return Ok(());
        }
        file.finish()?;
        self.outcome.files += 1;
        self.outcome.bytes += entry.len();
        Ok(())
    }
}

fn cannot_pull(entry: &Entry) -> String {
    format!("cannot pull {}", text::path(&entry.path))
}
