//! Ways to wire two hosts together.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use polyrail_proto::pairing::Route;
use polyrail_proto::wire::{RailInfo, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// One subnet, on which every rail reaches every other.
    OneSubnet,
    /// Each plane has a subnet, and nothing routes between them.
    SubnetPerRail,
    /// Each rail has a subnet to itself, and all are routed.
    Routed,
    /// The addresses suggest one subnet, but only rails on the same plane reach each other.
    RailOnly,
}

pub const WIRINGS: [Wiring; 4] = [Wiring::OneSubnet, Wiring::SubnetPerRail, Wiring::Routed, Wiring::RailOnly];

/// The local rails (side 0) and the remote ones (side 1). Every rail reaches at least one on the other side.
#[derive(Clone, Debug)]
pub struct Fabric {
    pub wiring: Wiring,
    pub rails: [Vec<RailInfo>; 2],
    planes: [Vec<u8>; 2],
}

impl Fabric {
    /// Deals rails of these speeds to planes in a shuffled order, so that rail i need not reach rail i.
    pub fn new(wiring: Wiring, speeds: [&[u32]; 2], rng: &mut fastrand::Rng) -> Self {
        let plane_count = speeds[0].len().min(speeds[1].len());
        let planes = speeds.map(|speeds| {
            let mut planes: Vec<u8> = (0..speeds.len()).map(|rail| (rail % plane_count) as u8).collect();
            rng.shuffle(&mut planes);
            planes
        });
        let rails = [0, 1].map(|side| {
            let rail = |(rail, &mbits): (usize, &u32)| {
                let host = (1 + side * 100 + rail) as u8;
                let subnet = match wiring {
                    Wiring::OneSubnet | Wiring::RailOnly => 0,
                    Wiring::SubnetPerRail => planes[side][rail],
                    Wiring::Routed => host,
                };
                let address = Ipv4Net::new_assert(Ipv4Addr::new(10, 0, subnet, host), 24);
                let (name, addresses) = (rail.to_string(), vec![address.into()]);
                RailInfo { transport: Transport::Tcp, name, addresses, port: 7000, mbits, place: Default::default() }
            };
            speeds[side].iter().enumerate().map(rail).collect()
        });
        Self { wiring, rails, planes }
    }

    pub fn reaches(&self, [local, remote]: [usize; 2]) -> bool {
        matches!(self.wiring, Wiring::OneSubnet | Wiring::Routed) || self.planes[0][local] == self.planes[1][remote]
    }
}

/// The numbers of a route's local and remote rail.
pub fn ends(route: &Route) -> [usize; 2] {
    [&route.local, &route.remote]
        .map(|name| name.trim_start_matches("efa/").parse().expect("rails are named by number"))
}
