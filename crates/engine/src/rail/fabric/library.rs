//! The little that a fabric's library must do: register memory, send messages and read remote memory.

use std::any::Any;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::memory::backing::Backing;
use crate::memory::medium::Medium;
use crate::memory::span::Span;

/// An endpoint's name for another endpoint.
pub(super) type PeerId = u64;
/// Numbers an endpoint's operations. Numbers are small, and reused once they are done.
pub(super) type OpId = usize;

/// How a device behaves.
#[derive(Clone, Debug)]
pub(super) struct Traits {
    /// The library and what it runs over, for a report.
    pub description: String,
    /// The largest message to send.
    pub message: usize,
    /// The largest read, or zero if it cannot read.
    pub most_read: usize,
    /// The most bytes that one lane should be reading at a time.
    pub most_reading: usize,
    /// Shorter ranges are faster gathered into messages.
    pub worth_reading: usize,
    /// The device can read and write GPU memory itself.
    pub reaches_gpus: bool,
    /// Closing a key also stops the reads that are using it. Otherwise only closing the endpoint does.
    pub keys_revoke: bool,
    /// A peer that has been disconnected can be used again from the same endpoint.
    pub reconnects: bool,
    /// A connection that has failed is replaced at its next use. Otherwise only a new endpoint reaches that peer.
    pub recovers: bool,
    /// Its descriptor also shows when the library has something to send again. Otherwise it is polled while it is busy.
    pub wakes_to_retry: bool,
}

impl Traits {
    /// A library answers reads over TCP in one call that lasts until none is left, and its lanes are deaf meanwhile.
    /// With the rest of a window held back at the reader, the next reads are there when that call ends.
    ///
    /// A read is not a whole number of pages, so that few start on one. There the short header of its answer would put
    /// the socket's copy just ahead of its source, which is eight times slower on AMD's Zen 3.
    pub fn over_tcp(self) -> Self {
        Self { most_read: self.most_read.min(1_000_000), most_reading: 4 << 20, worth_reading: 16 << 10, ..self }
    }

    /// Whether such memory is worth offering to the device. The rest is staged, and travels as messages.
    pub fn takes(&self, medium: Medium) -> bool {
        medium.is_host() || (medium.gpu().is_some() && self.reaches_gpus)
    }
}

/// Memory that a device may use. Dropping it closes the key.
pub(super) struct Registration {
    /// What local operations on it must pass.
    pub descriptor: usize,
    /// What a peer needs to read it.
    pub key: Vec<u8>,
    /// The address at which a peer reads its first byte.
    pub origin: u64,
    pub _handle: Box<dyn Any + Send + Sync>,
}

/// One open device.
pub(super) trait Domain: Any + Send + Sync {
    fn traits(&self) -> &Traits;

    /// Lets peers read the memory, and lets us read into it if it is writable. No key is asked to allow writing.
    ///
    /// # Safety
    /// The memory must stay mapped until the registration is dropped.
    unsafe fn register(self: Arc<Self>, memory: &Backing) -> io::Result<Registration>;

    fn open_endpoint(self: Arc<Self>) -> io::Result<Box<dyn Endpoint>>;
}

/// What became of an operation that was offered.
pub(super) enum Posted {
    Done,
    /// An [`Event::Done`] follows.
    Pending,
    /// Offer it again later.
    Refused,
}

pub(super) enum Event {
    Message(Vec<u8>),
    Done(OpId, io::Result<()>),
    PeerFailed(PeerId, io::Error),
    /// The endpoint is of no more use.
    Broken(io::Error),
}

/// Bytes of registered memory.
#[derive(Clone, Copy)]
pub(super) struct Local {
    pub span: Span,
    pub descriptor: usize,
    pub on_gpu: bool,
}

/// Reliable messages in no order, to any number of peers. Once it is dropped, it touches no memory.
pub(super) trait Endpoint: Send {
    fn address(&self) -> &[u8];

    fn connect(&mut self, address: &[u8]) -> io::Result<PeerId>;

    /// Only for a peer with no operation under way and no imported key.
    fn disconnect(&mut self, peer: PeerId);

    /// Makes a peer's key ready for reads.
    fn import(&mut self, peer: PeerId, key: &[u8]) -> io::Result<u64>;

    /// Only for an imported key that no read is using.
    fn release(&mut self, _key: u64) {}

    /// # Safety
    /// The bytes must stay registered and unchanged until the operation is done or the endpoint is dropped.
    unsafe fn send(&mut self, op: OpId, peer: PeerId, from: Local) -> io::Result<Posted>;

    /// # Safety
    /// The bytes must stay registered and writable until the operation is done or the endpoint is dropped.
    unsafe fn read(&mut self, op: OpId, peer: PeerId, into: Local, key: u64, address: u64) -> io::Result<Posted>;

    /// Makes progress, on peers' reads too, and appends what has happened. Returns whether there was any.
    fn poll(&mut self, events: &mut Vec<Event>) -> bool;

    /// A descriptor that lives as long as the endpoint, if it has one. Without one it must be polled by the clock.
    fn descriptor(&self) -> Option<RawFd>;

    /// Asks for the descriptor to become readable at the next work. `false` if there is work already.
    fn may_sleep(&mut self) -> bool;
}
