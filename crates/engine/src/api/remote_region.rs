//! A peer's region.

use polyrail_proto::target::check_access;
use polyrail_proto::wire::{AtomicOp, Descriptor, Rights, Status};

use super::atomic::{Atomic, Word};
use crate::base::error::{Error, ErrorKind, Result, unreadable};
use crate::memory::checks::{misaligned, out_of_bounds};

/// Names one registration of one incarnation of a peer. It is plain data, and grants nothing that the peer does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteRegion(pub(crate) Descriptor);

impl RemoteRegion {
    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What we may do to it.
    pub fn rights(&self) -> Rights {
        self.0.rights()
    }

    /// Its base in its owner's address space, for programs that name remote memory by address. For a file it is
    /// the offset at which the region begins.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Its owner's name for it.
    pub fn label(&self) -> &str {
        &self.0.label
    }

    /// The incarnation of its owner.
    pub fn incarnation(&self) -> u64 {
        self.0.incarnation
    }

    /// Its number, which is higher for each later registration of that incarnation.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The descriptor as opaque, versioned bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    /// Reads what [`RemoteRegion::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Descriptor::from_bytes(bytes).map(Self).map_err(unreadable)
    }

    #[inline]
    pub(crate) fn check(&self, offset: u64, len: u64, wanted: Rights) -> Result<()> {
        check_access(self.len(), self.rights(), offset, len, wanted).map_err(|status| match status {
            Status::Denied => {
                let (id, rights) = (self.id(), self.rights());
                Error::new(
                    ErrorKind::Denied,
                    format!("remote region {id} grants {rights:?}, and this needs {wanted:?}"),
                )
            }
            _ => out_of_bounds("remote", self.id(), self.len(), offset, len),
        })
    }

    pub(crate) fn atomic<W: Word>(&self, offset: u64, op: Atomic<W>) -> Result<AtomicOp> {
        self.check(offset, size_of::<W>() as u64, Rights::ReadWrite)?;
        if !self.address().wrapping_add(offset).is_multiple_of(size_of::<W>() as u64) {
            return Err(misaligned(offset, size_of::<W>(), self.id()));
        }
        Ok(op.at(self.id(), offset))
    }
}
