//! Work that may block or that wants several cores, and the one pool of threads that does it.

pub(crate) mod completion;
pub(crate) mod devices;
pub(crate) mod local;
pub(crate) mod parallel;
pub(crate) mod pool;
pub(crate) mod queue;
pub(crate) mod staging;
