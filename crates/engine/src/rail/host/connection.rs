//! One lane between two processes on a host.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use polyrail_proto::RegionId;
use polyrail_proto::wire::{RemoteSpan, Rights};

use super::credentials::Credentials;
use super::messages::{self, FORGET, Message, RINGS, SHARE, SHARE_GPU, WAKE};
use super::pull::{Pull, read_process};
use super::ring::Rings;
use crate::base::logging::log_once;
use crate::base::socket::{Interest, Socket};
use crate::copy::pool::CopyPool;
use crate::copy::queue::{Completed, WorkQueue};
use crate::memory::gpu::ipc::PeerRegion;
use crate::memory::mapping::Mapping;
use crate::memory::payload::Payload;
use crate::memory::registered::Memory;
use crate::memory::span::Span;
use crate::rail::seam::{Direct, SendMode, Stream};

/// `process_vm_readv` pins each range's pages. For shorter ranges, two copies through the ring are faster.
const WORTH_READING: usize = 16 << 10;
/// After a pull has failed, this many slices go through the ring, where the sender sees what is wrong.
const RING_AFTER_FAILURE: u32 = 64;
const MOST_MAPPINGS: usize = 4096;

pub(super) struct HostConnection {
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
    on_gpus: BTreeMap<RegionId, Arc<PeerRegion>>,
    failures_seen: u64,
    ring_only: u32,
    pull: Pull,
    pool: Arc<CopyPool>,
    /// Pulls that have yet to be polled. Each ends as it is posted, since it only copies host memory.
    pulled: VecDeque<Payload>,
    /// Why the socket ended. What the ring still holds is delivered first.
    ended: Option<io::Error>,
}

impl HostConnection {
    pub fn new(socket: Socket, pool: &Arc<CopyPool>) -> Self {
        let Credentials { process, same_user } = Credentials::of_peer(&socket);
        Self {
            socket,
            rings: None,
            process,
            same_user,
            reads_process: None,
            shared: BTreeMap::new(),
            mapped: BTreeMap::new(),
            on_gpus: BTreeMap::new(),
            failures_seen: 0,
            ring_only: 0,
            pull: Pull::default(),
            pool: Arc::clone(pool),
            pulled: VecDeque::new(),
            ended: None,
        }
    }

    /// The dialler's end, which makes the rings.
    pub fn offer(socket: Socket, pool: &Arc<CopyPool>) -> io::Result<Self> {
        let (rings, file) = Rings::create()?;
        messages::send(&socket, RINGS, 0, Some(file.as_fd()))?;
        Ok(Self { rings: Some(rings), ..Self::new(socket, pool) })
    }

    fn read_messages(&mut self) -> io::Result<()> {
        while let Some(Message { kind, region, file, ipc_handle }) = messages::receive(&self.socket)? {
            match (kind, file) {
                (RINGS, Some(file)) if self.rings.is_none() => self.rings = Some(Rings::accept(&file)?),
                (RINGS, _) => return Err(io::Error::other("the shared ring did not arrive")),
                // A region that cannot be mapped fails its pulls, and so comes through the ring.
                (SHARE, Some(file)) if self.mapped.len() < MOST_MAPPINGS => {
                    self.mapped.extend(Mapping::of_peer(&file, false).map(|mapping| (region, mapping)));
                }
                (SHARE_GPU, _) if self.on_gpus.len() < MOST_MAPPINGS => {
                    self.on_gpus.insert(region, Arc::new(PeerRegion::new(ipc_handle)));
                }
                (FORGET, _) => {
                    self.mapped.remove(&region);
                    self.on_gpus.remove(&region);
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
        let Some(ipc_handle) = memory.backing.ipc_handle.as_deref().filter(|_| allowed) else { return false };
        self.share_once(memory, |socket| messages::send_ipc_handle(socket, memory.id, ipc_handle))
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

    /// Whether the next slice may be exported, which it may not for a while after the peer has failed to pull one.
    fn may_export(&mut self) -> bool {
        let Some(rings) = &self.rings else { return false };
        let failures = rings.theirs().failures.load(Relaxed);
        if std::mem::replace(&mut self.failures_seen, failures) != failures {
            self.ring_only = RING_AFTER_FAILURE;
        }
        let may_export = self.ring_only == 0;
        self.ring_only = self.ring_only.saturating_sub(1);
        may_export
    }

    /// Takes in the messages that share these exports' regions, which the ring may have overtaken.
    fn await_shares(&mut self, exports: &[RemoteSpan]) {
        let is_new = |region| region != 0 && !self.mapped.contains_key(&region) && !self.on_gpus.contains_key(&region);
        if self.ended.is_none() && exports.iter().any(|export| is_new(export.mapping.get())) {
            self.ended = self.read_messages().err();
        }
    }

    /// Where an export's bytes are in our mapping of the peer's region.
    fn locate(&self, export: &RemoteSpan, len: usize) -> Option<usize> {
        let (mapping, size) = self.mapped.get(&export.mapping.get())?;
        let offset = export.offset.get() as usize;
        (offset.checked_add(len)? <= *size).then(|| mapping.base() + offset)
    }

    /// The peer's GPU region and the offset for each export, if they are all in such regions.
    fn locate_on_gpus(&self, exports: &[RemoteSpan]) -> Option<Vec<(Arc<PeerRegion>, usize)>> {
        let locate = |export: &RemoteSpan| {
            let region = self.on_gpus.get(&export.mapping.get()).filter(|region| region.is_usable())?;
            Some((Arc::clone(region), export.offset.get() as usize))
        };
        exports.iter().map(locate).collect()
    }

    /// Copies what the peer exported from its host memory, one export for each span. Returns whether all of it came.
    ///
    /// # Safety
    /// The spans must be writable during the call, with no reference in use over them.
    unsafe fn pull_into(&mut self, exports: &[RemoteSpan], spans: &[Span]) -> bool {
        let mapped = exports.iter().any(|export| export.mapping != 0);
        // Once the peer has gone, its process id may be another's.
        if !mapped && (self.ended.is_some() || !matches!(self.reads_process, Some(Ok(())))) {
            return false;
        }
        self.pull.clear();
        for (export, span) in exports.iter().zip(spans) {
            let from = if mapped { self.locate(export, span.len) } else { Some(export.offset.get() as usize) };
            let Some(from) = from else { return false };
            self.pull.push(*span, from);
        }
        // SAFETY: the caller vouches for the spans, and each source lies in a mapping that we hold until this returns.
        unsafe { self.pull.run((!mapped).then_some(self.process), &self.pool) }
    }

    fn fill(&mut self, payload: &mut Payload, exports: &[RemoteSpan]) {
        self.await_shares(exports);
        if !payload.is_in_host_memory()
            && payload.is_on_one_gpu()
            && let Some(sources) = self.locate_on_gpus(exports)
        {
            return payload.set_gpu_sources(sources);
        }
        payload.stage_to_receive();
        // SAFETY: `access` gives spans of writable, registered memory that stays so during the call.
        if payload.access(|spans| unsafe { self.pull_into(exports, spans) }) == Some(false) {
            payload.interrupt();
            if let Some(rings) = &self.rings {
                rings.mine().failures.fetch_add(1, SeqCst);
            }
            self.probe();
        }
    }

    /// Whether the peer can pull a payload that is in host memory, and if so whether by its mappings.
    fn share_host_memory(&mut self, payload: &Payload) -> Option<bool> {
        if payload.by_region().all(|(memory, _)| self.share(memory)) {
            // The peer's mapping would not show that we have protected ours. Copying fails where it should.
            return (!payload.is_unreadable_for_peer()).then_some(true);
        }
        let reads_process = self.rings.as_ref().is_some_and(|rings| rings.theirs().reads_process.load(Relaxed) != 0);
        (reads_process && payload.mean_span() >= WORTH_READING).then_some(false)
    }
}

/// Names each span by its place in a region that the peer has `mapped`, or else by its address.
fn name_spans(payload: &Payload, mapped: bool, exports: &mut Vec<RemoteSpan>) {
    for (memory, spans) in payload.by_region() {
        let (mapping, base) = if mapped { (memory.id, memory.backing.base) } else { (0, 0) };
        exports.extend(
            spans
                .iter()
                .map(|span| RemoteSpan { mapping: mapping.into(), offset: ((span.address - base) as u64).into() }),
        );
    }
}

/// A wake-up that does not fit the socket is not needed, since others wait there.
fn waker(socket: &Socket) -> impl Fn() {
    || _ = messages::send(socket, WAKE, 0, None)
}

impl Stream for HostConnection {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn is_connected(&self) -> bool {
        true
    }

    fn direct(&mut self) -> Option<&mut dyn Direct> {
        Some(self)
    }

    unsafe fn send(&mut self, head: &[u8], spans: &[Span], _mode: SendMode) -> io::Result<usize> {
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

impl Direct for HostConnection {
    fn export(&mut self, payload: &Payload, exports: &mut Vec<RemoteSpan>) -> bool {
        if !self.may_export() {
            return false;
        }
        let mapped = if payload.is_in_host_memory() {
            self.share_host_memory(payload)
        } else {
            payload.by_region().all(|(memory, _)| self.share_gpu(memory)).then_some(true)
        };
        let Some(mapped) = mapped else { return false };
        name_spans(payload, mapped, exports);
        true
    }
}

// SAFETY: every copy has ended by the time that `post` returns.
unsafe impl WorkQueue for HostConnection {
    fn post(&mut self, mut payload: Payload, remote: &[RemoteSpan]) -> io::Result<()> {
        if payload.failure.is_none() {
            self.fill(&mut payload, remote);
        }
        self.pulled.push_back(payload);
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Completed>> {
        Ok(self.pulled.pop_front().map(Completed::new))
    }

    fn stop(&mut self) {}
}
