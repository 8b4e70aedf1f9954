//! Builds a job, in three exchanges through the launcher: of hosts, then of memory, then of who has mapped whom.

mod create;
mod exchange;
mod layout;
mod near;
mod pe_info;
mod report;
mod settings;

pub use create::{create_job, prepare};
pub use exchange::Exchanges;
