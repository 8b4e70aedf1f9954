//! Counters, and the port that shows them.

pub(crate) mod endpoint;
mod http;
pub(crate) mod meters;
pub(crate) mod page;
