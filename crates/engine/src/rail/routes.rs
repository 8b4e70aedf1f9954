//! Which of a peer's rails ours could reach, and the route of last resort.

use std::net::{Ipv4Addr, SocketAddr};

use polyrail_proto::pairing::Topology;
use polyrail_proto::wire::{Card, RailInfo, Transport};

use super::set::RailSet;

impl RailSet {
    /// Both engines' rails. `dialled` is the address at which the peer gave us its card, if it did.
    pub fn topology(&self, peer: &Card, dialled: Option<SocketAddr>) -> Topology {
        let (usable, our_card) = (self.usable(), self.card());
        let within_reach = |rail: &&RailInfo| self.kind(rail.transport).is_some_and(|kind| kind.may_reach(peer));
        let remote: Vec<_> = peer.rails.iter().filter(within_reach).cloned().collect();
        let first_address = |rails: &[RailInfo]| {
            let rail = rails.iter().find(|rail| rail.transport == Transport::Tcp)?;
            Some(SocketAddr::new(rail.addresses.first()?.addr(), rail.port))
        };
        let detour = first_address(&usable).and(first_address(&remote)).and_then(|first| match first {
            _ if peer.host == our_card.host && first.ip().is_loopback() => Some(first),
            _ if peer.host == our_card.host => Some(SocketAddr::new(Ipv4Addr::LOCALHOST.into(), first.port())),
            _ if self.restricted => None,
            _ => dialled.or(Some(first).filter(|first| !first.ip().is_loopback())),
        });
        let detour = detour.filter(|address| address.ip().is_loopback() || !self.loopback_only);
        Topology { local: usable, remote, detour }
    }
}
