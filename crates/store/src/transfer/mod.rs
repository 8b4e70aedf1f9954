//! Moving objects' bytes between local memory and mounts, for clients and for holders that fetch.

pub mod buffers;
pub mod mounts;
pub mod mover;
pub mod request;
