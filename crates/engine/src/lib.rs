//! One-sided reads and writes of registered memory, over every NIC that two machines have.
//!
//! ```
//! use polyrail::{Engine, Rights};
//!
//! # fn main() -> polyrail::Result<()> {
//! let target = Engine::builder().listen("127.0.0.1").start()?;
//! let inbox = target.allocate(1 << 20, Rights::ReadWrite)?;
//!
//! let engine = Engine::builder().listen("127.0.0.1").start()?;
//! let peer = engine.connect(&target.address().to_string())?;
//! let greeting = engine.register(b"hello".to_vec(), Rights::None)?;
//! peer.write(&greeting, 0, &peer.regions()?[0], 0, 5)?.wait()?;
//!
//! let mut landed = [0; 5];
//! inbox.read_into(0, &mut landed)?;
//! assert_eq!(&landed, b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! No safe call gives a slice over bytes that a peer can change, and forgetting a handle only leaks.

#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("Polyrail runs on 64-bit Linux, on x86-64 and aarch64");

// Each folder imports only those that follow it here.
mod api;

mod runtime;

mod link;

mod lane;

mod rail;

mod copy;

mod memory;

mod metrics;

mod base;

// These and the limits are all that may show of the protocol crate.
pub use polyrail_proto::initiator::Effect;
pub use polyrail_proto::wire::{Rights, Transport};

pub use crate::api::atomic::{Atomic, Word};
pub use crate::api::batch::{Batch, Stride};
pub use crate::api::builder::EngineBuilder;
pub use crate::api::card::Card;
pub use crate::api::engine::Engine;
pub use crate::api::gpu_event::GpuEvent;
pub use crate::api::peer::Peer;
pub use crate::api::prepared::{AnyRegion, Prepared};
pub use crate::api::region::Region;
pub use crate::api::remote_region::RemoteRegion;
pub use crate::api::transfer::Transfer;
pub use crate::base::address::{resolve, with_port};
pub use crate::base::allocator::Allocator;
pub use crate::base::error::{Error, ErrorKind, Result};
pub use crate::base::logging::init_logging;
pub use crate::base::report::{GpuPath, LaneReport, RailReport};
pub use crate::base::settings::{Settings, parse_size};
pub use crate::lane::inbox::Notification;
pub use crate::memory::allocator::SharedMemory;

/// What an engine refuses to go beyond. A later release may raise them.
pub mod limits {
    pub use polyrail_proto::limits::{
        MAX_ACTIVE_TRANSFERS, MAX_BATCH_RANGES, MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, MAX_QUEUED_NOTIFICATION_BYTES,
        MAX_QUEUED_NOTIFICATIONS,
    };
}

/// What the other crates share with the engine. None of it is stable.
#[doc(hidden)]
pub mod internal {
    pub use crate::api::gpu_event::{gpu_of_stream, hold_stream};
    pub use crate::base::descriptors::raise_descriptor_limit;
    pub use crate::base::fork::{Origin, Unshared};
    pub use crate::base::machine::{is_from_this_machine, machine_id};
    pub use crate::base::serial::Serial;
    pub use crate::base::settings::{clean_token, parse_duration};
    pub use crate::base::spin::Spin;
    pub use crate::base::sync::{lock, sleep_until, thread_waker, without_signals};
    pub use crate::base::text::{is_plain, plain};
    pub use crate::metrics::endpoint::{Endpoint, Publication, Source, metrics_addresses};
    pub use crate::metrics::page::Page;
    pub use crate::rail::tcp::interfaces::own_addresses;
    pub use crate::rail::{UcxMappings, UcxOffer, share_ucx_memory};

    /// The token's handshake and the encryption that it keys, without their framing.
    pub mod token {
        pub use crate::base::keyring::{Keyring, Keys};
        pub use crate::base::tls::{Mismatch, Session, is_tls};
        pub use crate::base::tls_keys::{TlsKeys, provider};
        pub use crate::base::token::{Nonce, Proofs, Protocol, Role, admit_without_token, nonce};
    }
}

/// Runs the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
