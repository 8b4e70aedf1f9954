//! Remote memory access: puts, gets and atomics on any PE, and their order and completion.

mod context;
mod contexts;
mod in_flight;
mod queue;
mod target;

pub use context::{Context, ContextTeam};
pub use contexts::Contexts;
pub use queue::{Route, Signal};
pub use target::Urgency;
