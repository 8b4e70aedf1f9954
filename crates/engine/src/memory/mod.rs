//! Registered memory, and the gate that revokes it.

mod allocator;
pub(crate) mod copy;
pub(crate) mod file;
pub(crate) mod guard;
mod mapping;
mod medium;
mod protection;
mod table;

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, Mutex, Weak};

pub use allocator::Allocator;
pub(crate) use allocator::{Mappable, forget_reservations};
pub(crate) use mapping::{Mapping, page_size, sealed_memfd};
pub(crate) use medium::{Medium, Move, Room, carry, status_of};
use polyrail_proto::RegionId;
use polyrail_proto::target::check_access;
use polyrail_proto::wire::{AtomicOp, Descriptor, Place, Rights, Status};
pub(crate) use protection::is_writable;
pub(crate) use table::Table;

use crate::fork::Unshared;
use crate::gpu::Export;
use crate::sync::{lock, wait_until};

const REVOKED: u64 = 1 << 63;

/// Where a region's bytes are, and what may be done to them.
#[derive(Clone, Debug)]
pub(crate) struct Backing {
    pub medium: Medium,
    /// An address in that medium. The provenance of a host address has been exposed.
    pub base: usize,
    pub len: usize,
    pub writable: bool,
    /// A file whose writers exclude each other in the kernel.
    pub locked_inode: Option<file::Inode>,
    /// What peers on this host can map GPU memory by.
    pub export: Option<Box<Export>>,
    /// A descriptor through which peers on this host can map it, read-only. The region's handle owns it, so that a
    /// batch which outlives the region does not keep its pages.
    pub share: Weak<Unshared<OwnedFd>>,
    /// Its allocator's own registration, which the rail that made it borrows. The region's handle owns this too.
    pub registration: Option<Weak<dyn Any + Send + Sync>>,
}

impl Backing {
    pub fn plain(base: *mut u8, len: usize) -> Self {
        Self::new(Medium::Host, base.expose_provenance(), len)
    }

    pub fn new(medium: Medium, base: usize, len: usize) -> Self {
        let export = medium.gpu().and_then(|gpu| Export::new(gpu, base, len)).map(Box::new);
        Self { medium, base, len, writable: true, locked_inode: None, export, share: Weak::new(), registration: None }
    }

    fn place(&self) -> Place {
        match self.medium {
            Medium::Host => crate::locality::of_memory(self.base, self.len),
            Medium::File(_) => Place::default(),
            Medium::Gpu(gpu) => gpu.place,
        }
    }
}

/// One registration. Its bytes are valid while it is pinned, and while a transfer of ours that names it is under way.
#[derive(Debug)]
pub(crate) struct Memory {
    pub id: RegionId,
    /// The engine that it is registered with.
    pub incarnation: u64,
    pub rights: Rights,
    pub backing: Backing,
    pub place: Place,
    pub label: Mutex<String>,
    /// The region whose registrations with devices this alias uses, instead of having its own.
    pub registered_as: Option<Arc<Memory>>,
    /// They are revoked with it.
    aliases: Mutex<Vec<Weak<Memory>>>,
    /// The number of pins, and `REVOKED`.
    gate: AtomicU64,
}

/// Holds off revocation for one copy or system call. Never held while waiting for a peer.
pub(crate) struct Pin<'a>(&'a Memory);

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.0.gate.fetch_sub(1, Release);
    }
}

impl Memory {
    pub fn pin(&self) -> Option<Pin<'_>> {
        let before = self.gate.fetch_add(1, Acquire);
        Some(Pin(self)).filter(|_| before & REVOKED == 0)
    }

    /// Refuses new pins, and waits for those that are held.
    pub fn revoke(&self) {
        self.gate.fetch_or(REVOKED, SeqCst);
        wait_until(|| self.gate.load(Acquire) == REVOKED);
    }

    /// Its aliases. Once it is revoked, no more are added.
    pub fn aliases(&self) -> Vec<Arc<Memory>> {
        lock(&self.aliases).iter().filter_map(Weak::upgrade).collect()
    }

    pub fn is_revoked(&self) -> bool {
        self.gate.load(SeqCst) & REVOKED != 0
    }

    /// The address of a range that a peer asks for.
    #[inline]
    pub fn locate(&self, offset: u64, len: u64, wanted: Rights) -> Result<usize, Status> {
        check_access(self.backing.len as u64, self.rights, offset, len, wanted)?;
        Ok(self.backing.base + offset as usize)
    }

    /// Applies an atomic on behalf of someone who needs `wanted`, and returns the earlier value.
    pub fn atomic(&self, op: &AtomicOp, wanted: Rights) -> Result<u64, Status> {
        let address = self.locate(op.offset, op.width.into(), wanted)?;
        if !self.backing.medium.is_host() {
            return Err(Status::NotHostMemory);
        }
        if !address.is_multiple_of(op.width.into()) {
            return Err(Status::Misaligned);
        }
        if !self.backing.writable {
            return Err(Status::Denied);
        }
        let _pin = self.pin().ok_or(Status::Stale)?;
        // SAFETY: the word is in bounds, aligned and pinned, and no reference covers it.
        unsafe { guard::update(address, op.width, |old| op.result(old)) }.map_err(|_| Status::Fault)
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor {
            incarnation: self.incarnation,
            id: self.id,
            len: self.backing.len as u64,
            rights: self.rights as u32,
            address: self.backing.base as u64,
            label: lock(&self.label).clone(),
            place: self.place.if_known(),
        }
    }
}
