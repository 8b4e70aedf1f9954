//! Clients' requests.

pub mod commit;
pub mod scanning;
pub mod serving;
pub mod sessions;
