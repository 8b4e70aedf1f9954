//! Names for moments, lanes and regions.

/// Time since an origin of the caller's choice.
pub type Time = std::time::Duration;

/// Names a lane among all that one engine ever dials. Never zero, and never reused.
pub type LaneId = u64;

/// Names a region among all that one incarnation ever registers. Never reused.
pub type RegionId = u64;
