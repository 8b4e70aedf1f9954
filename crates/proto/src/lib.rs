//! Polyrail's protocol: the wire format, slicing, lane choice, scheduling and fencing.
//!
//! Nothing here does I/O, reads a clock or starts a thread. Events and the time go in and actions come out, so the
//! engine and the simulator run the same code. This crate is internal to Polyrail; programs use `polyrail`.

#![forbid(unsafe_code)]

pub mod flow;
pub mod handshake;
mod ids;
pub mod initiator;
pub mod limits;
pub mod pairing;
pub mod size;
pub mod slice;
pub mod target;
pub mod token;
pub mod wire;

pub use ids::{LaneId, RegionId, Time};
