//! OpenSHMEM 1.6 on the engine. `api/table.txt` lists the C functions, each a thin wrapper over one of [`abi`]'s.
//!
//! A PE is *near* if we have mapped its heap, and *far* if it is reached through the engine.

mod abi;
mod atomic;
mod call;
mod collective;
mod context;
mod control;
mod job;
mod launcher;
mod life;
mod memory;
mod network;
mod post;
mod settings;
mod start;
mod steward;
mod team;
mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic aborts at the C boundary, so no lock is ever seen poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
