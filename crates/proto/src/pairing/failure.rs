//! Why a lane closed, or never opened.

use std::fmt;

use crate::wire::WireError;

/// The kinds of [`Failure`]. Those from `Refused` on are answers, in rising order of how much they explain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureKind {
    /// We closed it: it was idle, or it carried a transfer that had to end.
    Retired,
    /// Nothing came back in time.
    Silent,
    /// The connection broke, or there is no route.
    Lost,
    /// No engine listens there.
    Refused,
    /// Another engine or incarnation listens there.
    WrongEngine,
    /// The peer holds all the lanes that it may.
    Full,
    /// The tokens differ.
    Unauthorized,
    /// The wire versions differ.
    Version,
}

/// Why a lane closed, or never opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Its kind.
    pub kind: FailureKind,
    /// The same in words.
    pub detail: String,
}

impl Failure {
    /// A failure of this kind.
    pub fn new(kind: FailureKind, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into() }
    }

    /// Whether something answered no, so that waiting is unlikely to help.
    pub fn is_answer(&self) -> bool {
        self.kind >= FailureKind::Refused
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl From<WireError> for Failure {
    fn from(error: WireError) -> Self {
        let kind = if matches!(error, WireError::Version(_)) { FailureKind::Version } else { FailureKind::Refused };
        Self::new(kind, error.to_string())
    }
}
