//! A library in memory that takes every liberty which a real one may, for what no provider at hand does: it reorders
//! messages and reads, refuses work at random, has short limits and no descriptor, and may lack reads or registration.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use polyrail_lab::{Log, alone};
use polyrail_proto::wire::{Rights, Transport};

use super::library::{Domain, Endpoint, Event, Local, OpId, PeerId, Posted, Registration, Traits};
use crate::Engine;
use crate::base::settings::Settings;
use crate::base::sync::lock;
use crate::memory::backing::Backing;
use crate::memory::cpu_copy::copy;
use crate::memory::span::Span;

const LEN: usize = 3_000_001;
const MESSAGE: usize = 3000;
const MOST_READ: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    NoReads,
    ReadsFail,
    /// Its first full message fails, and so does all later work between the same two endpoints.
    BreaksOnce,
    /// It registers its own buffers and no region, as under a low limit on locked memory.
    NoRegions,
}

static LAST: AtomicU64 = AtomicU64::new(0);
static INBOXES: Mutex<BTreeMap<u64, Vec<Vec<u8>>>> = Mutex::new(BTreeMap::new());
static KEYS: Mutex<BTreeMap<u64, Span>> = Mutex::new(BTreeMap::new());

thread_local!(static NEXT: Cell<Option<Arc<MockDevice>>> = const { Cell::new(None) });

/// The device that a test on this thread wants opened next.
pub(super) fn planted() -> Option<Arc<dyn Domain>> {
    NEXT.take().map(|domain| domain as _)
}

struct MockDevice {
    flaw: Flaw,
    traits: Traits,
    bytes_read: AtomicUsize,
    /// The name of the thread that registered each region.
    registering_threads: Mutex<Vec<String>>,
    broken: OnceLock<([u8; 8], PeerId)>,
}

struct Key(u64);

impl Drop for Key {
    fn drop(&mut self) {
        lock(&KEYS).remove(&self.0);
    }
}

impl Domain for MockDevice {
    fn traits(&self) -> &Traits {
        &self.traits
    }

    unsafe fn register(self: Arc<Self>, memory: &Backing) -> io::Result<Registration> {
        if self.flaw == Flaw::NoRegions && memory.len == LEN {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        if memory.len == LEN {
            lock(&self.registering_threads).push(std::thread::current().name().unwrap_or_default().to_owned());
        }
        let key = LAST.fetch_add(1, Relaxed);
        lock(&KEYS).insert(key, Span { address: memory.base, len: memory.len });
        Ok(Registration {
            descriptor: key as usize,
            key: key.to_le_bytes().into(),
            origin: 0,
            _handle: Box::new(Key(key)),
        })
    }

    fn open_endpoint(self: Arc<Self>) -> io::Result<Box<dyn Endpoint>> {
        let number = LAST.fetch_add(1, Relaxed);
        lock(&INBOXES).insert(number, Vec::new());
        let (address, random) = (number.to_le_bytes(), fastrand::Rng::with_seed(number));
        Ok(Box::new(MockEndpoint { domain: self, address, posted: Vec::new(), random }))
    }
}

enum Work {
    Send(PeerId),
    Read { peer: PeerId, key: u64, offset: usize },
}

struct MockEndpoint {
    domain: Arc<MockDevice>,
    address: [u8; 8],
    posted: Vec<(OpId, Span, Work)>,
    random: fastrand::Rng,
}

fn number(bytes: &[u8]) -> io::Result<u64> {
    bytes.try_into().map(u64::from_le_bytes).map_err(io::Error::other)
}

impl MockEndpoint {
    fn post(&mut self, op: OpId, local: Local, most: usize, work: Work) -> io::Result<Posted> {
        let (span, within) = (local.span, lock(&KEYS)[&(local.descriptor as u64)]);
        assert!(
            span.len <= most
                && within.address <= span.address
                && span.address + span.len <= within.address + within.len
        );
        if self.posted.len() >= 24 || self.random.u32(0..8) == 0 {
            return Ok(Posted::Refused);
        }
        self.posted.push((op, span, work));
        Ok(Posted::Pending)
    }

    fn carry_out(&self, local: Span, work: Work) -> io::Result<()> {
        let (Work::Send(peer) | Work::Read { peer, .. }) = work;
        if self.domain.flaw == Flaw::BreaksOnce && local.len == MESSAGE {
            _ = self.domain.broken.set((self.address, peer));
        }
        if self.domain.broken.get() == Some(&(self.address, peer)) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        match work {
            Work::Send(peer) => {
                // SAFETY: the sender keeps the bytes until it is told that they have gone.
                let message = unsafe { std::slice::from_raw_parts(local.pointer(), local.len) };
                lock(&INBOXES).get_mut(&peer).ok_or(io::ErrorKind::NotConnected)?.push(message.to_vec());
            }
            Work::Read { key, offset, .. } => {
                let keys = lock(&KEYS);
                let allows = |region: &&Span| self.domain.flaw != Flaw::ReadsFail && offset + local.len <= region.len;
                let region = keys.get(&key).filter(allows).ok_or(io::ErrorKind::PermissionDenied)?;
                // SAFETY: the source is in bounds and its key is held open, and the reader keeps the destination.
                unsafe { copy(local.address, region.address + offset, local.len) }?;
                self.domain.bytes_read.fetch_add(local.len, Relaxed);
            }
        }
        Ok(())
    }
}

impl Endpoint for MockEndpoint {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn connect(&mut self, address: &[u8]) -> io::Result<PeerId> {
        number(address)
    }

    fn disconnect(&mut self, _peer: PeerId) {}

    fn import(&mut self, _peer: PeerId, key: &[u8]) -> io::Result<u64> {
        number(key)
    }

    unsafe fn send(&mut self, op: OpId, peer: PeerId, from: Local) -> io::Result<Posted> {
        self.post(op, from, MESSAGE, Work::Send(peer))
    }

    unsafe fn read(&mut self, op: OpId, peer: PeerId, into: Local, key: u64, address: u64) -> io::Result<Posted> {
        self.post(op, into, self.domain.traits.most_read, Work::Read { peer, key, offset: address as usize })
    }

    fn poll(&mut self, events: &mut Vec<Event>) -> bool {
        self.random.shuffle(&mut self.posted);
        for (op, local, work) in self.posted.split_off(self.random.usize(0..=self.posted.len())) {
            events.push(Event::Done(op, self.carry_out(local, work)));
        }
        let arrived = lock(&INBOXES).get_mut(&u64::from_le_bytes(self.address)).map(std::mem::take);
        events.extend(arrived.into_iter().flatten().map(Event::Message));
        !events.is_empty()
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    fn may_sleep(&mut self) -> bool {
        true
    }
}

impl Drop for MockEndpoint {
    fn drop(&mut self) {
        lock(&INBOXES).remove(&u64::from_le_bytes(self.address));
    }
}

fn start(flaw: Flaw) -> (Engine, Arc<MockDevice>) {
    let (description, most_read) = ("a test".to_owned(), if flaw == Flaw::NoReads { 0 } else { MOST_READ });
    let traits = Traits {
        description,
        message: MESSAGE,
        most_read,
        most_reading: 64 << 10,
        worth_reading: 4096,
        reaches_gpus: false,
        keys_revoke: true,
        reconnects: true,
        recovers: false,
        wakes_to_retry: true,
    };
    let domain = Arc::new(MockDevice {
        flaw,
        traits,
        bytes_read: AtomicUsize::new(0),
        registering_threads: Mutex::default(),
        broken: OnceLock::new(),
    });
    NEXT.set(Some(Arc::clone(&domain)));
    let settings = Settings { transports: vec![Transport::Ofi], ..Settings::default() };
    (Engine::builder().listen("127.0.0.1").settings(settings).start().unwrap(), domain)
}

/// Writes with a notification and reads back, and returns whether each side's device read anything.
fn round_trips(flaws: [Flaw; 2]) -> [bool; 2] {
    let [(near, near_device), (far, far_device)] = flaws.map(start);
    let [local, remote] = [&near, &far].map(|engine| engine.allocate(LEN, Rights::ReadWrite).unwrap());
    let (peer, mut random) = (near.meet(&far.card()).unwrap(), fastrand::Rng::with_seed(1));
    for len in [1, 70_000, LEN, 20_000, LEN] {
        let (mut sent, mut landed, mut batch) = (vec![0; len], vec![0; len], crate::Batch::write());
        random.fill(&mut sent);
        local.write_from(0, &sent).unwrap();
        batch.push(&local, 0, &remote.descriptor(), (LEN - len) as u64, len).unwrap();
        batch.set_notification(Some(b"landed")).unwrap();
        let write = peer.submit(&batch).unwrap();
        far.wait_notification(std::time::Duration::from_secs(30)).unwrap().unwrap();
        remote.read_into(LEN - len, &mut landed).unwrap();
        assert!(landed == sent, "announced before {len} bytes had landed");
        write.wait().unwrap();

        local.write_from(0, &vec![0; len]).unwrap();
        peer.read(&local, 0, &remote.descriptor(), (LEN - len) as u64, len).unwrap().wait().unwrap();
        local.read_into(0, &mut landed).unwrap();
        assert!(landed == sent && far.try_notification().unwrap().is_none());
    }
    let bases = [&local, &remote].map(|region| region.as_ptr().addr());
    [&local, &remote].into_iter().for_each(|region| region.revoke().unwrap());
    assert!(lock(&KEYS).values().all(|span| !bases.contains(&span.address)), "a key outlived its region");
    for device in [&near_device, &far_device] {
        let threads = lock(&device.registering_threads);
        assert!(threads.iter().all(|name| name == "polyrail-copy"), "a lane registered a region: {threads:?}");
    }
    [near_device, far_device].map(|device| device.bytes_read.load(Relaxed) > 0)
}

#[test]
fn order_back_pressure_and_limits_are_not_assumed() {
    assert_eq!(round_trips([Flaw::None; 2]), [true; 2]);
}

#[test]
fn messages_take_over_where_either_side_cannot_read_or_register() {
    alone(|| {
        let log = Log::capture();
        for flaw in [Flaw::NoReads, Flaw::NoRegions] {
            assert_eq!([round_trips([flaw, Flaw::None]), round_trips([Flaw::None, flaw])], [[false; 2]; 2]);
        }
        log.assert_has(1, "WARN");
        log.assert_has(1, "others that it cannot register (see ulimit -l): out of memory");
    });
}

#[test]
fn aliases_that_peers_cannot_read_share_one_registration_and_the_others_close_their_own() {
    let [(near, _), (far, far_device)] = [Flaw::None; 2].map(start);
    let local = near.allocate(LEN, Rights::None).unwrap();
    let region = Arc::new(far.allocate(LEN, Rights::None).unwrap());
    let keys = || -> Vec<u64> {
        lock(&KEYS).iter().filter(|(_, span)| span.address == region.as_ptr().addr()).map(|(key, _)| *key).collect()
    };
    let peer = near.meet(&far.card()).unwrap();
    let write_through_new_alias = || {
        let alias = far.alias(&region, Rights::Write).unwrap();
        let before = far_device.bytes_read.load(Relaxed);
        peer.write(&local, 0, &alias.descriptor(), 0, LEN).unwrap().wait().unwrap();
        assert!(far_device.bytes_read.load(Relaxed) > before);
    };
    write_through_new_alias();
    let first = keys();
    assert_eq!(first.len(), 1);
    write_through_new_alias();
    assert_eq!(keys(), first);

    let readable = far.alias(&region, Rights::Read).unwrap();
    peer.read(&local, 0, &readable.descriptor(), 0, LEN).unwrap().wait().unwrap();
    assert_eq!(keys().len(), 2);
    readable.revoke().unwrap();
    assert_eq!(keys(), first);
    region.revoke().unwrap();
    assert!(keys().is_empty());
}

#[test]
fn a_connection_that_stays_broken_gets_a_new_endpoint() {
    assert_eq!(round_trips([Flaw::BreaksOnce; 2]), [true; 2]);
}

#[test]
fn messages_take_over_where_reads_keep_failing() {
    alone(|| {
        let log = Log::capture();
        assert_eq!(round_trips([Flaw::ReadsFail; 2]), [false; 2]);
        // One for each side.
        log.assert_has(2, "WARN remote reads keep failing, so bytes travel as messages until one works: permission");
    });
}
