//! The files of one attempt at a pull, as its threads share them. A relay serves its children from here too.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use polyrail::ErrorKind;
use polyrail::internal::{lock, thread_waker};

use super::chunks::{Layout, Piece};
use super::digest::Digester;
use super::manifest::Entry;
use super::output::{Output, open_to_read};
use super::partial::PartialFile;
use super::sessions::Store;
use super::watermark::Watermark;
use crate::base::error::{Error, Result};
use crate::base::threads::Stop;
use crate::wire::Digest;

#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    /// It is in the output folder already.
    Present,
    /// Its bytes from this offset on must be read, after which it must have this digest.
    Lacking(u64, Digest),
    /// It has changed at the server.
    Changed,
}

/// One file's contents.
#[derive(Default)]
pub struct Item {
    pub id: u32,
    /// Indices of the manifest. The bytes are written under the first, and the others are linked to that.
    pub names: Vec<usize>,
    /// What the survey found.
    pub finding: OnceLock<Finding>,
    /// The server has said so since then.
    pub has_changed: AtomicBool,
    /// What an earlier pull left, for the stages that continue it.
    pub resumed_digest: Mutex<Option<Digester>>,
    pub resumed_file: Mutex<Option<PartialFile>>,
    pub temporary_name: OnceLock<String>,
    /// What was read has the right digest.
    pub is_verified: AtomicBool,
    pub is_in_place: AtomicBool,
}

impl Item {
    pub fn is_given_up(&self) -> bool {
        self.finding.get() == Some(&Finding::Changed) || self.has_changed.load(Ordering::Acquire)
    }

    /// Whether the piece has to be read. Once this is false for a surveyed file, it stays so.
    pub fn lacks(&self, piece: &Piece) -> bool {
        matches!(self.finding.get(), Some(Finding::Lacking(from, _)) if piece.offset >= *from) && !self.is_given_up()
    }
}

pub struct Wanted {
    pub entries: Arc<[Entry]>,
    /// In the order of the layout.
    pub items: Vec<Item>,
    pub layout: Layout,
    pub output: Output,
    pub landed: Watermark,
    pub hashed: Watermark,
    pub written: Watermark,
    /// Bytes that have been dealt with, and those of them that were read.
    pub bytes_done: AtomicU64,
    pub bytes_moved: AtomicU64,
    pub stop: Stop,
    failure: Mutex<Option<Error>>,
    receiver: Waker,
}

impl Wanted {
    /// `chosen` are indices of `entries`, in order. The calling thread is the one that [`Wanted::wake`] unparks.
    pub fn new(entries: &Arc<[Entry]>, chosen: &[usize], output: &Output) -> Self {
        let mut names: Vec<(u32, usize)> =
            chosen.iter().filter_map(|&at| Some((entries[at].contents?.id, at))).collect();
        names.sort_unstable();
        let item = |names: &[(u32, usize)]| Item {
            id: names[0].0,
            names: names.iter().map(|it| it.1).collect(),
            ..Item::default()
        };
        let items: Vec<Item> = names.chunk_by(|a, b| a.0 == b.0).map(item).collect();
        let layout = Layout::new(entries, |id| items.binary_search_by_key(&id, |item| item.id).is_ok());
        let (landed, hashed, written, bytes_done, bytes_moved, stop, failure) = Default::default();
        let (entries, output, receiver) = (Arc::clone(entries), output.clone(), thread_waker());
        Self {
            entries,
            items,
            layout,
            output,
            landed,
            hashed,
            written,
            bytes_done,
            bytes_moved,
            stop,
            failure,
            receiver,
        }
    }

    pub fn entry(&self, item: &Item) -> &Entry {
        &self.entries[item.names[0]]
    }

    pub fn ids(&self) -> Vec<u32> {
        self.items.iter().map(|item| item.id).collect()
    }

    pub fn pieces(&self, chunk: u64) -> impl Iterator<Item = (&Item, Piece)> {
        self.layout.pieces(chunk).map(|piece| (&self.items[piece.file], piece))
    }

    /// The file that is being written.
    pub fn current(&self) -> Option<&Item> {
        let chunk = Some(self.written.get()).filter(|chunk| *chunk < self.layout.chunks())?;
        self.pieces(chunk).next().map(|(item, _)| item)
    }

    pub fn wake(&self) {
        self.receiver.wake_by_ref();
    }

    /// Ends the attempt if a stage has failed.
    pub fn note(&self, outcome: Result<()>) {
        if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
            lock(&self.failure).get_or_insert(error);
            self.wake();
        }
    }

    pub fn failure(&self) -> Result<()> {
        lock(&self.failure).clone().map_or(Ok(()), Err)
    }

    /// The file is renamed when it is whole, so it is looked for under its temporary name first.
    fn open(&self, output: &mut Output, item: &Item) -> Option<File> {
        let (folder, name) = output.place_of(&self.entry(item).path).ok()?;
        let partial = item.temporary_name.get().and_then(|name| open_to_read(&folder, name.as_ref()).ok());
        partial.or_else(|| open_to_read(&folder, name).ok())
    }
}

impl Store for Wanted {
    type Reader = (Output, Option<(usize, File)>);

    fn reader(&self) -> Self::Reader {
        (self.output.clone(), None)
    }

    fn load(&self, (output, open): &mut Self::Reader, name: u64, slot: &mut [u8], stop: &Stop) -> Result<()> {
        let lacking = || Error::invalid(format!("chunk {name} will not be here"));
        let chunk = self.layout.chunk_named(name).ok_or_else(lacking)?;
        self.written.wait_for(chunk, stop)?.then_some(()).ok_or_else(lacking)?;
        for (item, piece) in self.pieces(chunk).filter(|(_, piece)| !piece.bytes.is_empty()) {
            if open.as_ref().is_none_or(|(file, _)| *file != piece.file) {
                *open = self.open(output, item).map(|file| (piece.file, file));
            }
            // What cannot be read fails the child's digest, and the child then turns to the server.
            _ = open.as_ref().map(|(_, file)| file.read_exact_at(&mut slot[piece.bytes], piece.offset));
        }
        Ok(())
    }
}
