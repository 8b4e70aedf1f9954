//! Links. A link is everything that we have to one incarnation of a peer, and it does what the protocol's initiator decides.

mod actions;
mod driving;
mod event_log;
mod events;
mod peer_card;
pub(crate) mod registry;
mod reporting;
pub(crate) mod state;
mod transfers;
mod zeroing;
