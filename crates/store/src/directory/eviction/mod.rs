//! The order in which objects are evicted.

pub mod ghosts;
pub mod policy;
pub mod reuse;
