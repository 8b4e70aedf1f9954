//! Objects in memory lent by many machines.
//!
//! ```
//! use polyrail_store::{Master, Store};
//!
//! # fn main() -> polyrail_store::Result<()> {
//! let master = Master::embedded()?;
//! let store = Store::connect(&master.address().to_string())?;
//! let _mount = store.mount(1 << 20)?;
//!
//! store.put("greeting", b"hello")?;
//! assert_eq!(store.get("greeting")?, b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! A get returns one whole value that was put, or an error, and never one that was removed or replaced before it
//! began. The holders know what they hold, so a new master rebuilds its index from them and nothing is lost with it.

mod client;
mod directory;
mod error;
mod etcd;
mod holder;
mod net;
mod object;
mod replay;
mod report;
mod server;
mod sync;
#[allow(missing_docs)]
mod wire;

pub use crate::client::{Found, Get, Put, PutOptions, Source, Store, StoreBuilder, Stored, Target};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::holder::{DEFAULT_DRAIN, Mount};
pub use crate::object::{Description, Extent, Listed, Pin, Version};
pub use crate::report::{HolderStatus, MountStatus, Status, Unmounted};
pub use crate::server::{Master, MasterOptions, State};

/// What the store refuses to go beyond. A later release may raise them.
pub mod limits {
    /// The longest key, in bytes of UTF-8.
    pub const MAX_KEY_BYTES: usize = 4096;
    /// The most replicas of one object.
    pub const MAX_REPLICAS: usize = 16;
    /// The most keys in one request to the master. Clients split larger batches.
    pub(crate) const MAX_KEYS_PER_REQUEST: usize = 4096;
    /// The most pieces that one holder keeps. Beyond it, puts evict.
    pub(crate) const MAX_PIECES_PER_HOLDER: usize = 1 << 26;
}

/// The state machines and their messages, for the command, simulators and benchmarks. None of it is stable.
#[doc(hidden)]
pub mod internal {
    pub use crate::directory::{Action, Config, Conn, Directory, Durable, RecordLimits, SavedChanges};
    pub use crate::holder::{Event, Identity, Ledger, Memory};
    pub use crate::net::{frame, handshake};
    pub use crate::replay::{Replayed, Trace};

    pub mod wire {
        pub use crate::wire::*;
    }
}

/// Runs the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/store.md")]
struct Manual;
