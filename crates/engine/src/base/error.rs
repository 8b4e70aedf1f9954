//! The one error type.

use std::fmt;

use polyrail_proto::RegionId;
use polyrail_proto::initiator::{Cause, Effect};
use polyrail_proto::limits::{MAX_QUEUED_NOTIFICATION_BYTES, MAX_QUEUED_NOTIFICATIONS};
use polyrail_proto::pairing::{Failure, FailureKind};
use polyrail_proto::wire::{Status, WireError};

use super::text::plain;

/// The result of anything in Polyrail that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or some bytes make no sense.
    Invalid,
    /// An address cannot be read, resolved or used.
    BadAddress,
    /// A range reaches past its region.
    OutOfBounds,
    /// A region's rights forbid the access.
    Denied,
    /// The peer never had such a region.
    UnknownRegion,
    /// A descriptor or peer is of an earlier incarnation, or a region has been deregistered.
    Stale,
    /// No lane to the peer could be opened.
    Unreachable,
    /// The two engines' tokens differ, or the peer has none and admits only its own machine.
    Unauthorized,
    /// The two engines' wire versions differ.
    Version,
    /// One of the [`limits`](crate::limits) was passed.
    Limit,
    /// The deadline passed.
    TimedOut,
    /// The transfer was cancelled.
    Cancelled,
    /// A transfer that this one was to follow has failed.
    EarlierFailed,
    /// A region could not be touched: it was unmapped or protected, its file ended or its disk is full, or its GPU failed.
    Fault,
    /// The engine has been closed.
    Closed,
    /// The handle was inherited through a fork.
    Forked,
    /// The operating system refused.
    System,
}

/// A failure: its kind, its culprit in words, and what it did to the peer's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    effect: Effect,
    message: Box<str>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What is known of the peer's memory. Only a failed write, atomic or notification leaves it other than untouched.
    pub fn effect(&self) -> Effect {
        self.effect
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self { kind, effect: Effect::Untouched, message: plain(&message.into()).into() }
    }

    pub(crate) fn with(self, effect: Effect) -> Self {
        Self { effect, ..self }
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the engine is closed")
    }

    pub(crate) fn system(doing: impl fmt::Display, error: impl Into<std::io::Error>) -> Self {
        Self::new(ErrorKind::System, format!("cannot {doing}: {}", error.into()))
    }

    pub(crate) fn check_limit(what: &str, size: usize, limit: usize) -> Result<()> {
        if size <= limit {
            return Ok(());
        }
        Err(Self::new(ErrorKind::Limit, format!("{what} is {size}, over the limit of {limit}")))
    }

    pub(crate) fn unreachable(peer: &str, failure: &Failure) -> Self {
        let kind = match failure.kind {
            FailureKind::WrongEngine => ErrorKind::Stale,
            FailureKind::Full => ErrorKind::Limit,
            FailureKind::Unauthorized => ErrorKind::Unauthorized,
            FailureKind::Version => ErrorKind::Version,
            _ => ErrorKind::Unreachable,
        };
        let state = if kind == ErrorKind::Stale { "is stale" } else { "cannot be reached" };
        Self::new(kind, format!("peer {peer:?} {state}: {failure}"))
    }

    /// The error of a transfer to `peer` that has ended.
    pub(crate) fn ended(peer: &str, cause: &Cause, effect: Effect) -> Self {
        let about = |kind, what: &str| Self::new(kind, format!("the transfer with peer {peer:?} {what}"));
        let error = match cause {
            Cause::Refused(status, region) => Self::refused(peer, *status, *region),
            Cause::Unreachable(failure) => Self::unreachable(peer, failure),
            Cause::TimedOut => about(ErrorKind::TimedOut, "passed its deadline"),
            Cause::Cancelled => about(ErrorKind::Cancelled, "was cancelled"),
            Cause::Closed => about(ErrorKind::Closed, "was cut short, because the engine closed"),
            Cause::Deregistered(id) => {
                about(ErrorKind::Stale, &format!("lost local region {id}, which was deregistered"))
            }
            Cause::Forgotten => {
                about(ErrorKind::Unreachable, "lost its lane, and the peer no longer knows what it applied")
            }
            Cause::EarlierFailed(earlier) => {
                let earlier = Self::ended(peer, earlier, Effect::Untouched);
                Self::new(ErrorKind::EarlierFailed, format!("an earlier transfer failed: {earlier}"))
            }
        };
        error.with(effect)
    }

    fn refused(peer: &str, status: Status, region: RegionId) -> Self {
        let of_region = |kind, what| match region {
            0 => Self::new(kind, format!("a local region {what}")),
            _ => Self::new(kind, format!("region {region} of peer {peer:?} {what}")),
        };
        let of_peer = |kind, what: &str| Self::new(kind, format!("peer {peer:?} {what}"));
        match status {
            Status::UnknownRegion => of_region(ErrorKind::UnknownRegion, "is unknown there"),
            Status::Stale => of_region(ErrorKind::Stale, "is stale: it has been deregistered"),
            Status::Denied => of_region(ErrorKind::Denied, "does not grant the right to this access"),
            Status::OutOfBounds => of_region(ErrorKind::OutOfBounds, "ends before a range of this transfer does"),
            Status::Misaligned => of_region(ErrorKind::Invalid, "has no aligned word at this offset"),
            Status::Fault => of_region(ErrorKind::Fault, "has pages that were unmapped or protected"),
            Status::EndOfFile => {
                of_region(ErrorKind::Fault, "was read past the end of its file, which may have shrunk")
            }
            Status::NoSpace => of_region(ErrorKind::Fault, "could not be written: no space is left for its file"),
            Status::Device => of_region(ErrorKind::Fault, "has a file or GPU that failed; its owner has logged why"),
            Status::NotHostMemory => of_region(ErrorKind::Invalid, "is not host memory, which an atomic needs"),
            Status::QueueFull => {
                let limit = format!("{MAX_QUEUED_NOTIFICATIONS} or {} MiB", MAX_QUEUED_NOTIFICATION_BYTES >> 20);
                of_peer(ErrorKind::Limit, &format!("holds its limit of uncollected notifications, {limit}"))
            }
            Status::Ok | Status::Skipped | Status::Interrupted | Status::Stalled => {
                of_peer(ErrorKind::Invalid, &format!("answered {status:?}, which makes no sense for this request"))
            }
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = match self.effect {
            Effect::Untouched => "",
            Effect::Partial => "; the target is partly written and now quiet",
            Effect::Unknown => "; what was written is unknown, and the target may still change",
        };
        write!(f, "{}{effect}", self.message)
    }
}

impl std::error::Error for Error {}

/// Not a `From`, which would make the protocol's error a part of the public interface.
pub(crate) fn unreadable(error: WireError) -> Error {
    let kind = match error {
        WireError::Version(_) => ErrorKind::Version,
        WireError::TooLarge { .. } => ErrorKind::Limit,
        WireError::Malformed(_) => ErrorKind::Invalid,
    };
    Error::new(kind, error.to_string())
}
