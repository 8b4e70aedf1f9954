//! A store client that lends memory. One thread follows the master, one fetches what it is told to, and one sends
//! heartbeats, so that no work of the others can pass for silence.

mod fetcher;
mod following;
pub mod leaving;
pub mod ledger;
mod memory;
mod metrics;
mod missed;
pub mod mount;
pub mod start;
pub mod state;
