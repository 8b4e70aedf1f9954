//! Hosts, their rails, and the switch that joins them.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::process::Command;

use crate::namespace::Namespace;
use crate::{Usage, eventually, skip};

/// In place of a rate: as fast as the machine goes.
pub const UNSHAPED: u32 = 0;

/// How a host's rails are addressed and wired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// One subnet with source routing, as on a cloud machine with many NICs.
    Routed,
    /// One subnet without source routing.
    Plain,
    /// Rail `i` has its own subnet and segment, and reaches only other hosts' rail `i`.
    Isolated,
}

/// A way for a rail to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// The cable is pulled, and the host can tell.
    Carrier,
    /// Packets vanish both ways while the carrier stays up.
    Silent,
    /// Packets on their way to the host vanish.
    Inbound,
    /// Packets from the host vanish.
    Outbound,
}

impl Cut {
    /// Every kind.
    pub const ALL: [Cut; 4] = [Cut::Carrier, Cut::Silent, Cut::Inbound, Cut::Outbound];
}

/// A switch to which hosts are added. Nothing in it can reach the machine's real network.
pub struct Lab {
    switch: Namespace,
    hosts: usize,
}

impl Lab {
    /// Without root or iproute2, calls [`skip`] and returns `None`.
    pub fn new() -> Option<Lab> {
        let switch = Namespace::new().map_err(|error| format!("network namespaces need root: {error}"));
        let ready = switch.and_then(|switch| {
            let setup = format!("{}; ip link set lo up; tc qdisc show", sysctl("ipv6/conf/default/disable_ipv6", 1));
            switch.try_shell(&setup).map_err(|error| format!("the lab needs root and iproute2: {error}"))?;
            Ok(Lab { switch, hosts: 0 })
        });
        ready.inspect_err(|reason| skip(reason)).ok()
    }

    /// An IPv4 host whose rail `i` is the interface `rail<i>`, shaped to `mbits[i]` both ways.
    pub fn host(&mut self, layout: Layout, mbits: &[u32]) -> Host {
        self.wired_host(layout, mbits, |number, rail| match layout {
            Layout::Isolated => (format!("10.77.{rail}.{number}"), 24),
            _ => (format!("10.77.{number}.{}", rail + 1), 16),
        })
    }

    /// Like [`Lab::host`], with IPv6 addresses only.
    pub fn ipv6_host(&mut self, layout: Layout, mbits: &[u32]) -> Host {
        self.wired_host(layout, mbits, |number, rail| match layout {
            Layout::Isolated => (format!("fd77:0:0:{rail}::{number}"), 64),
            _ => (format!("fd77::{number}:{}", rail + 1), 64),
        })
    }

    /// A host with loopback alone, to be wired with [`Host::add_rail`].
    pub fn bare_host(&mut self) -> Host {
        self.hosts += 1;
        let namespace = Namespace::new().expect("cannot make a network namespace");
        let settings = [
            // Each NIC answers for its own address only, or the switch would send all traffic to one.
            ("ipv4/conf/all/arp_ignore", 1),
            ("ipv4/conf/all/arp_announce", 2),
            ("ipv4/conf/all/rp_filter", 0),
            ("ipv4/conf/default/rp_filter", 0),
            ("ipv6/conf/default/disable_ipv6", 1),
            ("ipv6/conf/default/accept_dad", 0),
        ];
        let settings = settings.map(|(name, value)| sysctl(name, value)).join("; ");
        namespace.shell(&format!("{settings}; ip link set lo up"));
        Host { namespace, switch: self.switch.clone(), number: self.hosts, addresses: Vec::new() }
    }

    fn wired_host(&mut self, layout: Layout, mbits: &[u32], address: impl Fn(usize, usize) -> (String, u8)) -> Host {
        let mut host = self.bare_host();
        for (rail, &mbit) in mbits.iter().enumerate() {
            let (address, prefix) = address(host.number, rail);
            let address: IpAddr = address.parse().expect("too many hosts or rails");
            host.add_rail(if layout == Layout::Isolated { rail } else { 0 }, address, prefix);
            if layout == Layout::Routed {
                let (ip, subnet) = if address.is_ipv4() { ("ip", "10.77.0.0") } else { ("ip -6", "fd77::") };
                let table = 100 + rail;
                host.shell(&format!(
                    "{ip} route add {subnet}/{prefix} dev rail{rail} table {table}
                     {ip} rule add from {address} table {table}"
                ));
            }
            if mbit != UNSHAPED {
                host.shape(rail, mbit);
            }
        }
        host
    }
}

/// A network namespace with rails to the switch.
pub struct Host {
    namespace: Namespace,
    switch: Namespace,
    number: usize,
    addresses: Vec<IpAddr>,
}

impl Host {
    /// Adds the next rail and returns its index. It reaches only the rails on the same `segment` of the switch.
    pub fn add_rail(&mut self, segment: usize, address: IpAddr, prefix: u8) -> usize {
        let rail = self.addresses.len();
        let (port, host) = (self.port(rail), self.namespace.path());
        self.switch.shell(&format!(
            "[ -e /sys/class/net/br{segment} ] || ip link add br{segment} up type bridge mcast_snooping 0
             ip link add {port} up master br{segment} type veth peer name rail{rail} netns {host}"
        ));
        let family = sysctl(&format!("ipv6/conf/rail{rail}/disable_ipv6"), address.is_ipv4().into());
        self.shell(&format!("{family}; ip address add {address}/{prefix} dev rail{rail}; ip link set rail{rail} up"));
        self.addresses.push(address);
        self.await_link(rail);
        rail
    }

    /// How many rails it has.
    pub fn rails(&self) -> usize {
        self.addresses.len()
    }

    /// The address of one rail.
    pub fn address(&self, rail: usize) -> IpAddr {
        self.addresses[rail]
    }

    /// A command that runs on this host. Its process is killed when the thread that spawns it ends.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.namespace.command(program)
    }

    /// A path to its network namespace, for `nsenter`.
    pub fn namespace_path(&self) -> String {
        self.namespace.path()
    }

    /// Moves this process to the host. It must have one thread, as at the start of [`in_lab`](crate::in_lab).
    pub fn enter(&self) {
        eventually("no other thread would stay behind", || Usage::of_this_process().threads == 1);
        self.namespace.enter().expect("cannot enter a host");
    }

    /// Runs a script on this host and returns what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.namespace.shell(script)
    }

    /// Sets a rail's rate, both ways.
    pub fn shape(&self, rail: usize, mbit: u32) {
        let bucket = format!("root tbf rate {mbit}mbit burst 256kb latency 20ms");
        self.shell(&format!("tc qdisc replace dev rail{rail} {bucket}"));
        self.switch.shell(&format!("tc qdisc replace dev {} {bucket}", self.port(rail)));
    }

    /// Makes a rail fail until it is mended.
    pub fn cut(&self, rail: usize, cut: Cut) {
        let port = self.port(rail);
        // The switch's loopback discards frames meant for others, and small kernels have no drop action.
        let lose =
            |way| format!("tc filter add dev {port} {way} u32 match u32 0 0 action mirred egress redirect dev lo");
        let hooks = format!("tc qdisc replace dev {port} clsact");
        self.switch.shell(&match cut {
            Cut::Carrier => format!("ip link set {port} down"),
            Cut::Silent => format!("{hooks}; {}; {}", lose("ingress"), lose("egress")),
            Cut::Inbound => format!("{hooks}; {}", lose("egress")),
            Cut::Outbound => format!("{hooks}; {}", lose("ingress")),
        });
    }

    /// Undoes every cut of a rail.
    pub fn mend(&self, rail: usize) {
        let port = self.port(rail);
        self.switch.shell(&format!("tc qdisc del dev {port} clsact 2>/dev/null || true; ip link set {port} up"));
        self.await_link(rail);
    }

    /// Bytes sent plus bytes received so far, for each rail.
    pub fn wire_bytes(&self) -> Vec<u64> {
        let table = self.shell("cat /proc/net/dev");
        let total = |rail| {
            let name = format!("rail{rail}:");
            let row = table.lines().find_map(|line| line.trim_start().strip_prefix(&name)).expect("a rail is missing");
            let counters: Vec<u64> = row.split_whitespace().map(|field| field.parse().expect("a counter")).collect();
            let (received, sent) = (counters[0], counters[8]);
            received + sent
        };
        (0..self.rails()).map(total).collect()
    }

    /// What each rail has carried since [`Host::wire_bytes`] returned `earlier`.
    pub fn wire_bytes_since(&self, earlier: &[u64]) -> Vec<u64> {
        self.wire_bytes().iter().zip(earlier).map(|(now, then)| now - then).collect()
    }

    fn port(&self, rail: usize) -> String {
        format!("h{}p{rail}", self.number)
    }

    /// The kernel announces a new carrier up to a second late, unless it is asked about the link.
    fn await_link(&self, rail: usize) {
        let up = |side: &Namespace, link: &str| side.shell(&format!("ip link show {link}")).contains("state UP");
        eventually("the link is up", || {
            up(&self.switch, &self.port(rail)) && up(&self.namespace, &format!("rail{rail}"))
        });
    }
}

fn sysctl(name: &str, value: u32) -> String {
    format!("echo {value} >/proc/sys/net/{name}")
}
