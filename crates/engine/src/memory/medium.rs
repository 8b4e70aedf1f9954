//! What a region's bytes are kept in, and copying between any two such.

use std::io;
use std::os::fd::RawFd;

use polyrail_proto::wire::Status;

use super::copy::{Span, copy};
use super::{Mapping, file};
use crate::gpu::{Gpu, Pinned};

/// The CPU may load from and store to only the first. An address in a file is an offset.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Medium {
    Host,
    /// Open for as long as memory would be mapped.
    File(RawFd),
    Gpu(&'static Gpu),
}

impl Medium {
    pub fn is_host(self) -> bool {
        matches!(self, Self::Host)
    }

    pub fn gpu(self) -> Option<&'static Gpu> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }
}

impl PartialEq for Medium {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Host, Self::Host) => true,
            (Self::File(ours), Self::File(theirs)) => ours == theirs,
            (Self::Gpu(ours), Self::Gpu(theirs)) => ours.index == theirs.index,
            _ => false,
        }
    }
}

/// One range's addresses in the medium that it goes to and the one that it comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

/// Copies from one medium to another, and returns when the bytes are there.
///
/// # Safety
/// Every range must be valid during the call, with no reference in use over a destination.
pub(crate) unsafe fn carry(to: Medium, from: Medium, moves: &[Move]) -> io::Result<()> {
    let span = |address, it: &Move| Span { address, len: it.len };
    // SAFETY: the caller vouches for the ranges, and the room lasts until both of its copies are done.
    unsafe {
        match (to, from) {
            (Medium::Host, Medium::Host) => Ok(moves.iter().try_for_each(|it| copy(it.to, it.from, it.len))?),
            (Medium::Host, Medium::File(fd)) => {
                file::transfer(fd, false, moves.iter().map(|it| (it.from, span(it.to, it))))
            }
            (Medium::File(fd), Medium::Host) => {
                file::transfer(fd, true, moves.iter().map(|it| (it.to, span(it.from, it))))
            }
            (Medium::Gpu(gpu), Medium::Host | Medium::Gpu(_)) | (Medium::Host, Medium::Gpu(gpu)) => gpu.copy(moves),
            (Medium::File(_), _) | (_, Medium::File(_)) => {
                let mut room = Room::default();
                let mut at = room.take(moves.iter().map(|it| it.len).sum(), to.gpu().or(from.gpu()).is_some())?;
                let halves = moves.iter().map(|it| {
                    let between = at.split_front(it.len).address;
                    (Move { to: between, ..*it }, Move { from: between, ..*it })
                });
                let (first, second): (Vec<_>, Vec<_>) = halves.unzip();
                carry(Medium::Host, from, &first).and_then(|()| carry(to, Medium::Host, &second))
            }
        }
    }
}

/// What a peer is told of a failed [`carry`].
pub(crate) fn status_of(error: &io::Error) -> Status {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Status::EndOfFile,
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => Status::NoSpace,
        _ => Status::Device,
    }
}

/// Host memory for bytes on their way to or from another medium. It begins on a page, as direct I/O needs.
#[derive(Default)]
pub(crate) struct Room {
    pinned: Option<Pinned>,
    pageable: Option<(Mapping, usize)>,
}

impl Room {
    /// This many bytes, until the next call. A GPU's come from the pinned pool while that has any.
    pub fn take(&mut self, len: usize, for_gpu: bool) -> io::Result<Span> {
        self.release();
        self.pinned = for_gpu.then(|| Pinned::take(len)).flatten();
        let address = match (&self.pinned, &self.pageable) {
            (Some(pinned), _) => pinned.base,
            (None, Some((mapping, size))) if len <= *size => mapping.base(),
            _ => {
                let size = len.next_power_of_two();
                self.pageable.insert((Mapping::anonymous(size)?, size)).0.base()
            }
        };
        Ok(Span { address, len })
    }

    /// Gives back what others could use.
    pub fn release(&mut self) {
        self.pinned = None;
    }
}
