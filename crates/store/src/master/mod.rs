//! The master as a server: one thread that sleeps in its poller, and one that saves its state.

mod connection;
mod election;
mod event_loop;
mod gate;
pub mod handle;
mod metrics;
pub mod options;
mod shared;
mod state_file;
mod state_writer;
