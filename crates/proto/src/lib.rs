//! Polyrail's protocol: the wire format, slicing, lane choice, scheduling and fencing.
//!
//! Nothing here does I/O, reads a clock or starts a thread. Events and the time go in and actions come out, so the
//! engine and the simulator run the same code. This crate is internal to Polyrail; programs use `polyrail`.

#![forbid(unsafe_code)]

pub mod flow;
pub mod handshake;
pub mod initiator;
pub mod limits;
pub mod pairing;
pub mod size;
pub mod slice;
pub mod target;
pub mod token;
pub mod wire;

/// Time since an origin of the caller's choice.
pub type Time = std::time::Duration;

/// Names a lane among all that one engine ever dials. Never zero, and never reused.
pub type LaneId = u64;

/// Names a region among all that one incarnation ever registers. Never reused.
pub type RegionId = u64;
