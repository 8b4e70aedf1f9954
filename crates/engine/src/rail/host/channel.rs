//! One lane between two processes on a host.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use polyrail_proto::RegionId;
use polyrail_proto::wire::{Loan, Rights};

use super::credentials::Credentials;
use super::gpu::GpuRegions;
use super::messages::{self, FORGET, Message, RINGS, SHARE, SHARE_GPU, WAKE};
use super::pull::{Pull, read_process};
use super::ring::Rings;
use crate::gpu::Gpu;
use crate::lane::Payload;
use crate::memory::copy::Span;
use crate::memory::{Mapping, Memory};
use crate::monitor::log_once;
use crate::progress::Crew;
use crate::rail::{Carriage, Channel, Interest, Socket};

/// `process_vm_readv` pins each range's pages. For shorter ranges, two copies through the ring are faster.
const WORTH_READING: usize = 16 << 10;
/// After a pull has failed, this many slices go through the ring, where the sender sees what is wrong.
const RING_AFTER_FAILURE: u32 = 64;
const MOST_MAPPINGS: usize = 4096;

pub(super) struct HostChannel {
    socket: Socket,
    /// A listener has none until the dialler's first message.
    rings: Option<Rings>,
    /// The peer's process, or zero if it is hidden from us.
    process: libc::pid_t,
    same_user: bool,
    /// Whether we can read the peer's address space, once that has been tried.
    reads_process: Option<io::Result<()>>,
    /// Our regions whose descriptors the peer has.
    shared: BTreeMap<RegionId, Weak<Memory>>,
    /// The peer's regions that we have mapped, with their sizes.
    mapped: BTreeMap<RegionId, (Mapping, usize)>,
    on_gpus: GpuRegions,
    failures_seen: u64,
    ring_only: u32,
    pull: Pull,
    /// Why the socket ended. What the ring still holds is delivered first.
    ended: Option<io::Error>,
}

impl HostChannel {
    pub fn new(socket: Socket) -> Self {
        let Credentials { process, same_user } = Credentials::of_peer(&socket);
        Self {
            socket,
            rings: None,
            process,
            same_user,
            reads_process: None,
            shared: BTreeMap::new(),
            mapped: BTreeMap::new(),
            on_gpus: GpuRegions::default(),
            failures_seen: 0,
            ring_only: 0,
            pull: Pull::default(),
            ended: None,
        }
    }

    /// The dialler's end, which makes the rings.
    pub fn offer(socket: Socket) -> io::Result<Self> {
        let (rings, file) = Rings::create()?;
        messages::send(&socket, RINGS, 0, Some(file.as_fd()))?;
        Ok(Self { rings: Some(rings), ..Self::new(socket) })
    }

    fn read_messages(&mut self) -> io::Result<()> {
        while let Some(Message { kind, region, file, export }) = messages::receive(&self.socket)? {
            match (kind, file) {
                (RINGS, Some(file)) if self.rings.is_none() => self.rings = Some(Rings::accept(&file)?),
                (RINGS, _) => return Err(io::Error::other("the shared ring did not arrive")),
                // A region that cannot be mapped fails its pulls, and so comes through the ring.
                (SHARE, Some(file)) if self.mapped.len() < MOST_MAPPINGS => {
                    self.mapped.extend(Mapping::of_peer(&file, false).map(|mapping| (region, mapping)));
                }
                (SHARE_GPU, _) if self.on_gpus.len() < MOST_MAPPINGS => self.on_gpus.offer(region, export),
                (FORGET, _) => {
                    self.mapped.remove(&region);
                    self.on_gpus.forget(region);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Tries reading a word of the peer whose value is known, and tells the peer if that works.
    fn probe(&mut self) {
        let Some(rings) = &self.rings else { return };
        let (address, mut word) = (rings.theirs().probe.load(SeqCst), [0u64]);
        let from = Span { address: address as usize, len: 8 };
        let result = match self.process {
            0 => Err(io::Error::other("the peer is in another process namespace")),
            // SAFETY: the destination is a local variable.
            process => unsafe { read_process(process, &[Span::of_mut(&mut word)], &[from]) },
        };
        let result = result
            .and_then(|()| if word == [address] { Ok(()) } else { Err(io::Error::other("it read another process")) });
        rings.mine().reads_process.store(result.is_ok().into(), SeqCst);
        if let Some(error) = result.as_ref().err().filter(|error| error.raw_os_error() != Some(libc::ESRCH)) {
            log_once!(info, "the host rail falls back to its shared ring, since process_vm_readv failed: {error}");
        }
        self.reads_process = Some(result);
    }

    /// Makes sure that the peer has a descriptor for this region, if it may have one.
    fn share(&mut self, memory: &Arc<Memory>) -> bool {
        // A mapping shows the whole region, so another user gets one only of what it may read anyway.
        let allowed = self.same_user || memory.rights.allow(Rights::Read);
        let Some(file) = memory.backing.share.upgrade().filter(|_| allowed) else { return false };
        self.share_once(memory, |socket| messages::send(socket, SHARE, memory.id, Some(file.as_fd())))
    }

    /// The same for GPU memory. That mapping is writable, and CUDA gives none within one process.
    fn share_gpu(&mut self, memory: &Arc<Memory>) -> bool {
        let allowed = self.same_user && self.process as u32 != std::process::id();
        let Some(export) = memory.backing.export.as_deref().filter(|_| allowed) else { return false };
        self.share_once(memory, |socket| messages::send_export(socket, memory.id, export))
    }

    fn share_once(&mut self, memory: &Arc<Memory>, send: impl FnOnce(&Socket) -> io::Result<()>) -> bool {
        if !self.shared.contains_key(&memory.id) {
            if self.shared.len() >= MOST_MAPPINGS || send(&self.socket).is_err() {
                return false;
            }
            self.shared.insert(memory.id, Arc::downgrade(memory));
        }
        true
    }

    /// Whether the next slice may be lent, which it may not for a while after the peer has failed to pull one.
    fn may_lend(&mut self) -> bool {
        let Some(rings) = &self.rings else { return false };
        let failures = rings.theirs().failures.load(Relaxed);
        if std::mem::replace(&mut self.failures_seen, failures) != failures {
            self.ring_only = RING_AFTER_FAILURE;
        }
        self.ring_only.checked_sub(1).map(|left| self.ring_only = left).is_none()
    }

    /// Takes in the messages that share these loans' regions, which the ring may have overtaken.
    fn await_shares(&mut self, loans: &[Loan]) {
        let is_new = |region| region != 0 && !self.mapped.contains_key(&region) && !self.on_gpus.has(region);
        if self.ended.is_none() && loans.iter().any(|loan| is_new(loan.mapping.get())) {
            self.ended = self.read_messages().err();
        }
    }

    /// Where a loan's bytes are in our mapping of the peer's region.
    fn locate(&self, loan: &Loan, len: usize) -> Option<usize> {
        let (mapping, size) = self.mapped.get(&loan.mapping.get())?;
        let offset = loan.offset.get() as usize;
        (offset.checked_add(len)? <= *size).then(|| mapping.base() + offset)
    }
}

/// Names each span by its place in a region that the peer has `mapped`, or else by its address.
fn lend(payload: &Payload, mapped: bool, loans: &mut Vec<Loan>) {
    for (memory, spans) in payload.by_region() {
        let (mapping, base) = if mapped { (memory.id, memory.backing.base) } else { (0, 0) };
        loans.extend(
            spans.iter().map(|span| Loan { mapping: mapping.into(), offset: ((span.address - base) as u64).into() }),
        );
    }
}

/// A wake-up that does not fit the socket is not needed, since others wait there.
fn waker(socket: &Socket) -> impl Fn() {
    || _ = messages::send(socket, WAKE, 0, None)
}

impl Channel for HostChannel {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn is_connected(&self) -> bool {
        true
    }

    fn carriage(&mut self, payload: &Payload, loans: &mut Vec<Loan>) -> Carriage {
        if !self.may_lend() {
            return Carriage::Copied;
        }
        let reads_process = self.rings.as_ref().is_some_and(|rings| rings.theirs().reads_process.load(Relaxed) != 0);
        let mapped = payload.by_region().all(|(memory, _)| self.share(memory));
        if !mapped && (!reads_process || payload.mean_span() < WORTH_READING) {
            return Carriage::Copied;
        }
        // The peer's mapping would not show that we have protected ours. Copying fails where it should.
        if mapped && payload.is_unreadable_for_peer() {
            return Carriage::Copied;
        }
        lend(payload, mapped, loans);
        Carriage::Lent
    }

    fn lend_from_gpu(&mut self, payload: &Payload, loans: &mut Vec<Loan>) -> bool {
        let lent = self.may_lend() && payload.by_region().all(|(memory, _)| self.share_gpu(memory));
        if lent {
            lend(payload, true, loans);
        }
        lent
    }

    fn locate_for_gpu(&mut self, gpu: &'static Gpu, loans: &[Loan], spans: &[Span]) -> Option<Vec<usize>> {
        self.await_shares(loans);
        loans.iter().zip(spans).map(|(loan, span)| self.on_gpus.locate(gpu, loan, span.len)).collect()
    }

    unsafe fn send(&mut self, head: &[u8], spans: &[Span], _carriage: Carriage) -> io::Result<usize> {
        if let Some(error) = &self.ended {
            return Err(io::Error::new(error.kind(), error.to_string()));
        }
        let Some(rings) = &mut self.rings else { return Ok(0) };
        // SAFETY: `head` is a live slice, and the caller vouches for the rest.
        unsafe { rings.write([Span::of(head)].into_iter().chain(spans.iter().copied()), waker(&self.socket)) }
    }

    unsafe fn receive(&mut self, spans: &[Span], spare: Span) -> io::Result<usize> {
        let received = match &mut self.rings {
            // SAFETY: the caller vouches for the spans.
            Some(rings) => unsafe { rings.read(spans.iter().copied().chain([spare]), waker(&self.socket)) }?,
            None => 0,
        };
        if received == 0 {
            return self.ended.take().map_or(Ok(0), Err);
        }
        if self.reads_process.is_none() {
            self.probe();
        }
        Ok(received)
    }

    unsafe fn pull(&mut self, loans: &[Loan], spans: &[Span], crew: &Crew) -> io::Result<bool> {
        let mapped = loans.iter().any(|loan| loan.mapping != 0);
        self.await_shares(loans);
        self.pull.clear();
        let located = loans.iter().zip(spans).all(|(loan, span)| {
            let from = if mapped { self.locate(loan, span.len) } else { Some(loan.offset.get() as usize) };
            from.map(|from| self.pull.push(*span, from)).is_some()
        });
        // Once the peer has gone, its process id may be another's.
        let allowed = mapped || (self.ended.is_none() && matches!(self.reads_process, Some(Ok(()))));
        // SAFETY: the caller vouches for the spans, and each source lies in a mapping that we hold until this returns.
        let pulled = located && allowed && unsafe { self.pull.run((!mapped).then_some(self.process), crew) };
        if let (false, Some(rings)) = (pulled, &self.rings) {
            rings.mine().failures.fetch_add(1, SeqCst);
            self.probe();
        }
        Ok(pulled)
    }

    fn prepare_to_sleep(&mut self, wanted: Interest) -> Interest {
        // The socket is always writable, so asking for that wakes us at once.
        let must_look = self.ended.is_some() || self.rings.as_mut().is_some_and(|rings| !rings.sleep(wanted));
        Interest { read: true, write: must_look }
    }

    fn wake(&mut self) {
        if self.ended.is_none() {
            self.ended = self.read_messages().err();
        }
        if let Some(rings) = &self.rings {
            rings.stay_awake();
        }
    }

    fn tidy(&mut self, idle: bool) {
        self.shared.retain(|region, memory| {
            let registered = memory.upgrade().is_some_and(|memory| !memory.is_revoked());
            registered || messages::send(&self.socket, FORGET, *region, None).is_err()
        });
        if let Some(rings) = self.rings.as_mut().filter(|_| idle) {
            rings.trim();
            self.pull = Pull::default();
        }
    }

    fn note(&self) -> String {
        match &self.reads_process {
            Some(Err(error)) => format!("shared ring and mappings, since process_vm_readv failed: {error}"),
            _ => "shared ring, mappings and process_vm_readv".to_owned(),
        }
    }
}
