//! What happens to a chunk once it has landed in its slot: one thread hashes it, the next writes it, and several
//! more sync the files that are whole and give them their names.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, SyncSender};

use polyrail::internal::lock;
use polyrail::{Engine, Region, Rights};

use super::chunks::Piece;
use super::manifest::Entry;
use super::output::Output;
use super::partial::{PartialFile, link};
use super::survey::cannot_write;
use super::wanted::{Finding, Item, Wanted};
use crate::base::CHUNK_BYTES;
use crate::base::error::{Context, Result};

/// A file that is whole. One that was there already has no partial file, but may need its other names.
pub type Whole<'a> = (&'a Item, Option<PartialFile>);

/// Where chunks land. Each has its slot from when it is asked for until it has been written.
pub struct Slots {
    pub region: Region,
    pub count: u64,
}

impl Slots {
    pub fn new(engine: &Engine, count: u64) -> Result<Self> {
        Ok(Self { region: engine.allocate(count as usize * CHUNK_BYTES, Rights::None)?, count })
    }

    pub fn offset(&self, chunk: u64) -> usize {
        (chunk % self.count) as usize * CHUNK_BYTES
    }

    /// The first chunk that has no slot once `written` have been. Slots are given back several at a time, so that a
    /// disk that is slower than the link does not cut the reads into single chunks.
    pub fn room(&self, written: u64) -> u64 {
        written - written % self.count.div_ceil(4) + self.count
    }

    /// # Safety
    /// The chunk must have been read, and must not count as written while the slice lives.
    unsafe fn bytes(&self, chunk: u64, piece: &Piece) -> &[u8] {
        // SAFETY: a piece lies within its chunk. Peers have no rights to the region, and no read into the slot is under way.
        unsafe {
            std::slice::from_raw_parts(
                self.region.as_ptr().add(self.offset(chunk) + piece.bytes.start),
                piece.bytes.len(),
            )
        }
    }
}

pub fn hash(wanted: &Wanted, slots: &Slots) -> Result<()> {
    let mut open = None;
    for chunk in 0..wanted.layout.chunks() {
        if !wanted.landed.wait_for(chunk, &wanted.stop)? {
            break;
        }
        for (item, piece) in wanted.pieces(chunk).filter(|(item, piece)| item.lacks(piece)) {
            // What is open when another file begins belongs to one that was given up.
            let continued = open.take().filter(|(file, _)| *file == piece.file).map(|(_, digester)| digester);
            let mut digester = continued.or_else(|| lock(&item.resumed_digest).take()).unwrap_or_default();
            // SAFETY: a piece that is lacking has been read, and the writer follows us.
            digester.add(unsafe { slots.bytes(chunk, &piece) });
            if piece.is_last {
                let is_right =
                    matches!(item.finding.get(), Some(Finding::Lacking(_, digest)) if *digest == digester.finish());
                item.is_verified.store(is_right, Ordering::Release);
            } else {
                open = Some((piece.file, digester));
            }
        }
        wanted.hashed.set(chunk + 1);
    }
    Ok(())
}

pub fn write<'a>(wanted: &'a Wanted, slots: &Slots, whole: SyncSender<Whole<'a>>) -> Result<()> {
    let (mut output, mut open) = (wanted.output.clone(), None);
    for chunk in 0..wanted.layout.chunks() {
        if !wanted.hashed.wait_for(chunk, &wanted.stop)? {
            break;
        }
        for (item, piece) in wanted.pieces(chunk) {
            let is_lacking = item.lacks(&piece);
            if is_lacking {
                // SAFETY: a piece that is lacking has been read, and it counts as written only below.
                let bytes = unsafe { slots.bytes(chunk, &piece) };
                let appended = append(wanted, &mut output, item, open.take(), bytes);
                open = Some(appended.about(|| cannot_write(&wanted.entry(item).path))?);
                wanted.bytes_moved.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            }
            wanted.bytes_done.fetch_add(piece.bytes.len() as u64, Ordering::Relaxed);
            if !piece.is_last {
                continue;
            }
            let partial = open.take().or_else(|| lock(&item.resumed_file).take());
            if (is_lacking && item.is_verified.load(Ordering::Acquire)) || item.finding.get() == Some(&Finding::Present)
            {
                // Those who take it outlive us.
                _ = whole.send((item, partial));
            } else if let Some(partial) = partial {
                partial.remove();
            }
        }
        wanted.written.set(chunk + 1);
        if slots.room(chunk + 1) > slots.room(chunk) || wanted.landed.get() == chunk + 1 {
            wanted.wake();
        }
    }
    Ok(())
}

fn append(
    wanted: &Wanted,
    output: &mut Output,
    item: &Item,
    open: Option<PartialFile>,
    bytes: &[u8],
) -> Result<PartialFile> {
    let mut partial = match (open.or_else(|| lock(&item.resumed_file).take()), item.finding.get()) {
        (Some(partial), _) => partial,
        (None, Some(Finding::Lacking(_, digest))) => {
            let Entry { path, mode, .. } = wanted.entry(item);
            let (folder, name) = output.place_of(path)?;
            let partial = PartialFile::create(folder, name, digest, *mode)?;
            _ = item.temporary_name.set(partial.temporary_name().to_owned());
            partial
        }
        (None, _) => unreachable!("only what is lacking is written"),
    };
    match partial.append(bytes) {
        Ok(()) => Ok(partial),
        Err(error) => {
            // The disk is probably full, and should not be left so.
            partial.remove();
            Err(error.into())
        }
    }
}

pub fn finish(wanted: &Wanted, whole: &Mutex<Receiver<Whole>>) {
    let mut output = wanted.output.clone();
    loop {
        let Ok((item, partial)) = lock(whole).recv() else { return };
        wanted.note(put_in_place(wanted, &mut output, item, partial));
    }
}

fn put_in_place(wanted: &Wanted, output: &mut Output, item: &Item, partial: Option<PartialFile>) -> Result<()> {
    let first = wanted.entry(item);
    if let Some(partial) = partial {
        partial.finish(first.path.file_name().unwrap_or_default(), first.mode).about(|| cannot_write(&first.path))?;
    }
    for other in item.names[1..].iter().map(|&index| &wanted.entries[index]) {
        let symbolic =
            other.contents.is_some_and(|it| it.is_linked) && is_within_hugging_face_cache(&other.path, &first.path);
        link(output, &first.path, &other.path, other.mode, symbolic).about(|| cannot_write(&other.path))?;
    }
    item.is_in_place.store(true, Ordering::Release);
    Ok(())
}

/// The cache's own tools count on its links being symbolic.
fn is_within_hugging_face_cache(link: &Path, target: &Path) -> bool {
    let is_below =
        |path: &Path, folder: &str| path.parent().is_some_and(|above| above.iter().any(|name| name == folder));
    is_below(target, "blobs") && (is_below(link, "snapshots") || is_below(link, "blobs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_chunk_always_has_room_and_no_two_unwritten_ones_share_a_slot() {
        let engine = Engine::builder().listen("127.0.0.1").start().unwrap();
        for count in [1, 2, 3, 5, 32, 33] {
            let slots = Slots::new(&engine, count).unwrap();
            for written in 0..100 {
                assert!((written + 1..=written + count).contains(&slots.room(written)), "{written} of {count}");
                assert!(slots.room(written) <= slots.room(written + 1));
            }
        }
    }
}
