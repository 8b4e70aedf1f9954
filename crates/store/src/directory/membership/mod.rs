//! Holders joining, going and returning, and the record of what they miss.

pub mod expulsion;
pub mod holders;
pub mod joining;
pub mod losses;
pub mod reconciling;
pub mod recording;
pub mod reports;
pub mod saving;
