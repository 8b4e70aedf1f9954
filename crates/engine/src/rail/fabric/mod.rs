//! The `ofi` and `ucx` rails, one for each RDMA port, written once over what both libraries can do.
//!
//! A lane shakes hands over TCP and then moves onto the fabric. Frames and small payloads travel as numbered messages.
//! Bulk is lent, and the destination's side reads it, so only its owner ever starts a store into a process's memory.
//! To fence or drain a lane is then a local matter: wait for our own reads, or else close the endpoint.

#[macro_use]
mod abi;
mod alarm;
mod berth;
mod channel;
mod device;
mod exchange;
mod library;
mod loader;
mod loans;
mod nics;
mod ofi;
mod peers;
mod pool;
mod port;
mod rail;
mod ucx;
#[cfg(test)]
mod unruly;

pub(crate) use channel::FabricChannel;
pub(super) use nics::as_interfaces;
pub(crate) use port::Port;
pub(crate) use rail::FabricRail;
pub(crate) use ucx::allocate as allocate_with_ucx;
