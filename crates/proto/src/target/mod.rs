//! The target's rules: in what order it applies requests, what it answers, and how it fences a lane.
//!
//! The engine and the simulator both run these. Each supplies only the memory, and moves the payloads.

mod access;
mod lanes;
mod receipts;
mod session;

pub use access::check_access;
pub use lanes::{Fence, Lanes};
pub use receipts::{Ledger, MAX_UNSETTLED, Receipts};
pub use session::{Session, Step, Target};
