//! Collectives, over a team or an active set. Each takes a number of steps that grows as the logarithm of its size.
//!
//! They are made of tagged messages. So a team needs no symmetric memory, an active set needs nothing of its `pSync`,
//! and neither can be reused too soon.

mod active_set;
mod group;
mod messenger;
mod movement;
mod reduction;
mod subgroup;
mod sync;
mod team;

pub use active_set::ActiveSets;
pub use group::Group;
pub use messenger::Messenger;
pub use movement::{all_gather, all_to_all, broadcast, gather_bounds};
pub use reduction::{reduce, scan};
pub use sync::{sync, sync_around};
pub use team::{TeamHandle, Teams};
