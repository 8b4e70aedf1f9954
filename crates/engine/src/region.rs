//! Regions: ours, and a peer's.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use polyrail_proto::limits::MAX_NAME_BYTES;
use polyrail_proto::target::check_access;
use polyrail_proto::wire::{AtomicOp, Descriptor, Status};

use crate::error::unreadable;
use crate::memory::copy::Span;
use crate::memory::guard::Fault;
use crate::memory::{Medium, Memory, Move, Pin, carry};
use crate::shared::Shared;
use crate::sync::lock;
use crate::{Atomic, Error, ErrorKind, Result, Rights, Word};

/// Registered memory. Dropping the handle deregisters it; forgetting the handle leaks it.
///
/// Peers may change it at any time, so it gives no slice. Its copies may be torn by a write that is under way.
pub struct Region {
    pub(crate) memory: Arc<Memory>,
    pub(crate) shared: Arc<Shared>,
    /// Keeps the bytes alive. It is dropped after the region is revoked.
    pub(crate) owner: Box<dyn Any + Send + Sync>,
}

impl Region {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.memory.backing.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What peers may do to it.
    pub fn rights(&self) -> Rights {
        self.memory.rights
    }

    /// Its first byte. Memory that the engine allocated stays mapped until this handle is dropped, though not in a
    /// forked child. For GPU memory this is a device pointer, and for a file it is null.
    pub fn as_ptr(&self) -> *mut u8 {
        match self.memory.backing.medium {
            Medium::File(_) => std::ptr::null_mut(),
            _ => std::ptr::with_exposed_provenance_mut(self.memory.backing.base),
        }
    }

    /// The GPU that it is on, by CUDA's number.
    pub fn gpu(&self) -> Option<u32> {
        self.memory.backing.medium.gpu().map(|gpu| gpu.index)
    }

    /// The descriptor by which peers name it.
    pub fn descriptor(&self) -> RemoteRegion {
        RemoteRegion(self.memory.descriptor())
    }

    /// Names it for peers that call [`Peer::regions`](crate::Peer::regions).
    pub fn set_label(&self, label: &str) -> Result<()> {
        self.shared.origin.check()?;
        Error::check_limit("the label's length", label.len(), MAX_NAME_BYTES)?;
        label.clone_into(&mut lock(&self.memory.label));
        Ok(())
    }

    /// Copies bytes out, from `offset` on.
    pub fn read_into(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let (address, _pin) = self.access(offset, out.len(), false)?;
        // SAFETY: the range is in bounds and pinned.
        unsafe { self.load(address, out) }
    }

    /// # Safety
    /// The range must be the region's, and valid during the call.
    unsafe fn load(&self, from: usize, out: &mut [u8]) -> Result<()> {
        let whole = Move { to: Span::of_mut(out).address, from, len: out.len() };
        // SAFETY: the caller vouches for the source, and `out` is ours alone.
        unsafe { carry(Medium::Host, self.memory.backing.medium, &[whole]) }.map_err(|error| self.failed("read", error))
    }

    fn failed(&self, doing: &str, error: std::io::Error) -> Error {
        Error::new(ErrorKind::Fault, format!("cannot {doing} local region {}: {error}", self.memory.id))
    }

    /// Copies bytes in, from `offset` on.
    pub fn write_from(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (address, _pin) = self.access(offset, bytes.len(), true)?;
        let whole = Move { to: address, from: Span::of(bytes).address, len: bytes.len() };
        // SAFETY: the range is in bounds, writable and pinned, and no reference covers a region.
        unsafe { carry(self.memory.backing.medium, Medium::Host, &[whole]) }
            .map_err(|error| self.failed("write", error))
    }

    /// Applies an atomic here, atomically against those of peers, and returns the word's earlier value.
    pub fn atomic<W: Word>(&self, offset: usize, op: Atomic<W>) -> Result<W> {
        let _checked = self.access(offset, size_of::<W>(), true)?;
        match self.memory.atomic(&op.at(self.memory.id, offset as u64), Rights::None) {
            Ok(old) => Ok(W::from_low_bits(old)),
            Err(Status::Stale) => Err(stale(&self.memory)),
            Err(Status::Fault) => Err(self.failed("change", Fault.into())),
            Err(Status::NotHostMemory) => {
                let message = format!("local region {} is not host memory, which an atomic needs", self.memory.id);
                Err(Error::new(ErrorKind::Invalid, message))
            }
            Err(_) => Err(misaligned(offset as u64, size_of::<W>(), self.memory.id)),
        }
    }

    /// Ends all access and keeps the handle. When it returns, no peer can change the region, no read that saw later
    /// contents succeeds or keeps them, and our own transfers that used it have been cancelled and have ended.
    pub fn revoke(&self) -> Result<()> {
        self.shared.origin.check()?;
        self.shared.revoke(&self.memory);
        Ok(())
    }

    /// [Revokes](Region::revoke) the region and releases its memory.
    pub fn deregister(self) -> Result<()> {
        self.revoke()
    }

    /// Deregisters the region and returns its bytes: the vector that was registered, or else a copy.
    pub fn into_vec(mut self) -> Result<Vec<u8>> {
        self.shared.origin.check()?;
        if self.owner.is::<Vec<u8>>() {
            self.shared.revoke(&self.memory);
            return Ok(self.owner.downcast_mut().map(std::mem::take).unwrap_or_default());
        }
        let (address, _) = self.access(0, self.len(), false)?;
        self.shared.revoke(&self.memory);
        let mut bytes = vec![0; self.len()];
        // SAFETY: the memory was registered when this call began, so whoever keeps it alive does so until it returns.
        unsafe { self.load(address, &mut bytes) }?;
        Ok(bytes)
    }

    fn access(&self, offset: usize, len: usize, writes: bool) -> Result<(usize, Pin<'_>)> {
        self.shared.origin.check()?;
        let address = check_local(&self.memory, offset as u64, len as u64, writes)?;
        Ok((address as usize, self.memory.pin().ok_or_else(|| stale(&self.memory))?))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // It fails only in a forked child, where nothing is using the memory.
        _ = self.revoke();
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Region");
        fields.field("id", &self.memory.id).field("len", &self.len()).field("rights", &self.rights()).finish()
    }
}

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

/// The address of a range of our own region.
#[inline]
pub(crate) fn check_local(memory: &Memory, offset: u64, len: u64, writes: bool) -> Result<u64> {
    if writes && !memory.backing.writable {
        return Err(Error::new(ErrorKind::Denied, format!("local region {} is read-only", memory.id)));
    }
    let address = memory.locate(offset, len, Rights::None);
    address
        .map(|address| address as u64)
        .map_err(|_| out_of_bounds("local", memory.id, memory.backing.len as u64, offset, len))
}

pub(crate) fn stale(memory: &Memory) -> Error {
    Error::new(ErrorKind::Stale, format!("local region {} is stale: it has been deregistered", memory.id))
}

#[cold]
fn out_of_bounds(side: &str, id: u64, size: u64, offset: u64, len: u64) -> Error {
    let message = format!("{len} bytes at offset {offset} reach past {side} region {id}, which has {size} bytes");
    Error::new(ErrorKind::OutOfBounds, message)
}

fn misaligned(offset: u64, width: usize, id: u64) -> Error {
    Error::new(
        ErrorKind::Invalid,
        format!("the word at offset {offset} of region {id} is not aligned to {width} bytes"),
    )
}
