//! The threads that move bytes while no caller does.

mod attendant;
mod crew;
mod housekeeping;
mod poller;
mod worker;

pub(crate) use attendant::Attendant;
pub(crate) use crew::Crew;
pub(crate) use housekeeping::watch_interfaces;
pub(crate) use poller::{Key, Poller, Source, nanos};
pub(crate) use worker::work;
