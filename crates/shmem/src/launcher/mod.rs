//! Whatever started the job. It numbers the PEs, carries their first messages, and ends them all.

mod alone;
mod detect;
mod pmi;
mod pmix;

use std::io;

pub use detect::{connect, current, is_forked_child, pe_number};

/// A table of keys that a whole job shares.
pub trait Launcher: Send + Sync {
    fn name(&self) -> &'static str;
    /// Our PE's number, and how many there are.
    fn position(&self) -> (usize, usize);
    /// Publishes a value, and waits until every PE has published its own under that key.
    fn publish(&self, key: &str, value: &[u8]) -> io::Result<()>;
    fn look_up(&self, key: &str, pe: usize) -> io::Result<Vec<u8>>;
    /// The library is being initialized, perhaps again.
    fn join(&self) -> io::Result<()> {
        Ok(())
    }
    /// The library has been finalized, though it may be initialized again.
    fn leave(&self) {}
    /// The process is exiting, and the job can go on without it.
    fn finalize(&self) {}
    /// Ends every PE.
    fn abort(&self, _status: i32) {}
    /// Whether it has died, for a launcher whose library does not see to that.
    fn is_gone(&self) -> bool {
        false
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}
