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

mod address;
mod alias;
mod atomic;
mod batch;
mod card;
mod copier;
mod descriptors;
mod embedding;
mod engine;
mod error;
mod fork;
mod gpu;
mod inbox;
mod introduction;
mod lane;
mod link;
mod locality;
mod locals;
mod logging;
mod machine;
mod media;
mod memory;
mod monitor;
mod peer;
mod prepared;
mod progress;
mod rail;
mod region;
mod report;
mod settings;
mod shared;
mod spin;
mod sync;
mod token;
mod transfer;

// These and the limits are all that may show of the protocol crate.
pub use polyrail_proto::initiator::Effect;
pub use polyrail_proto::wire::{Rights, Transport};

pub use crate::address::{resolve, with_port};
pub use crate::atomic::{Atomic, Word};
pub use crate::batch::{Batch, Stride};
pub use crate::card::Card;
pub use crate::embedding::SharedMemory;
pub use crate::engine::{Engine, EngineBuilder};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::inbox::Notification;
pub use crate::logging::init_logging;
pub use crate::memory::Allocator;
pub use crate::peer::Peer;
pub use crate::prepared::{AnyRegion, Prepared};
pub use crate::region::{Region, RemoteRegion};
pub use crate::report::{GpuPath, LaneReport, RailReport};
pub use crate::settings::{Settings, parse_size};
pub use crate::transfer::Transfer;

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
    pub use crate::descriptors::raise_descriptor_limit;
    pub use crate::fork::Origin;
    pub use crate::machine::{is_from_this_machine, machine_id};
    pub use crate::monitor::{Endpoint, Page, Publication, Source, is_plain, plain};
    pub use crate::settings::clean_token;
    pub use crate::spin::Spin;
    pub use crate::sync::{lock, without_signals};

    /// The rules of the token's handshake, without its framing.
    pub mod token {
        pub use crate::token::{Nonce, Proofs, Protocol, Role, admit_without_token, nonce};
    }
}

/// Runs the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
