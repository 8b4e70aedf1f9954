//! What engines say to each other.
//!
//! The data path uses fixed little-endian frames. Everything else is Protocol Buffers. An engine speaks one
//! [`VERSION`] and refuses every other, so any change to what is sent raises it.

mod atomic;
mod card;
mod frame;
mod listing;
mod place;

use std::fmt;

pub use atomic::{AtomicKind, AtomicOp};
pub use card::{Card, RailInfo, Transport};
pub use frame::{Extent, Header, Loan, Reply, ReplyFrame, RequestFrame, Status, flag, kind};
pub use listing::{Descriptor, Listing, Rights};
pub use place::{Distance, Place};

/// The wire version.
pub const VERSION: u16 = 2;

/// Why bytes could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WireError {
    /// They come from another wire version.
    Version(u16),
    /// They claim a size beyond a stated limit.
    TooLarge {
        /// What was being read.
        what: &'static str,
        /// The size claimed.
        size: usize,
        /// The limit.
        limit: usize,
    },
    /// They are cut short, or not ours.
    Malformed(&'static str),
}

impl fmt::Display for WireError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version(theirs) => write!(f, "the peer speaks wire version {theirs}, and this engine {VERSION}"),
            Self::TooLarge { what, size, limit } => write!(f, "{what} of {size} is over the limit of {limit}"),
            Self::Malformed(what) => write!(f, "malformed {what}"),
        }
    }
}

impl std::error::Error for WireError {}

pub(crate) fn within(what: &'static str, size: usize, limit: usize) -> Result<(), WireError> {
    if size > limit { Err(WireError::TooLarge { what, size, limit }) } else { Ok(()) }
}

/// Wraps a message that stands alone: four bytes that say what it is, the version, and its length.
/// This layout is the same in every version, so that any two engines can name each other's.
pub(crate) struct Envelope {
    pub magic: &'static [u8; 4],
    pub what: &'static str,
    pub limit: usize,
}

impl Envelope {
    const PREFIX: usize = 10;

    pub fn seal(&self, message: &impl prost::Message) -> Vec<u8> {
        self.extend(&[], message)
    }

    /// Adds the fields of `more` to a sealed message.
    pub fn extend(&self, sealed: &[u8], more: &impl prost::Message) -> Vec<u8> {
        let body = [sealed.get(Self::PREFIX..).unwrap_or_default(), &more.encode_to_vec()].concat();
        [self.magic, &VERSION.to_le_bytes()[..], &(body.len() as u32).to_le_bytes(), &body].concat()
    }

    /// The size of the envelope that `bytes` begins, once enough of it is there to tell.
    pub fn size(&self, bytes: &[u8]) -> Result<Option<usize>, WireError> {
        if !self.magic.starts_with(&bytes[..bytes.len().min(4)]) {
            return Err(WireError::Malformed(self.what));
        }
        let Some(&[_, _, _, _, v0, v1, length @ ..]) = bytes.first_chunk::<{ Self::PREFIX }>() else {
            return Ok(None);
        };
        let version = u16::from_le_bytes([v0, v1]);
        if version != VERSION {
            return Err(WireError::Version(version));
        }
        let size = Self::PREFIX.saturating_add(u32::from_le_bytes(length) as usize);
        within(self.what, size, self.limit)?;
        Ok(Some(size))
    }

    pub fn open<M: prost::Message + Default>(&self, bytes: &[u8]) -> Result<M, WireError> {
        if self.size(bytes)? != Some(bytes.len()) {
            return Err(WireError::Malformed(self.what));
        }
        M::decode(&bytes[Self::PREFIX..]).map_err(|_| WireError::Malformed(self.what))
    }
}
