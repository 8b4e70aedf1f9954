//! The wire version, and why bytes may be unreadable.

use std::fmt;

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
