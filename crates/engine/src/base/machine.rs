//! Which machine this is, and whether a connection comes from it.

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

/// A name that all processes on one running kernel share, whatever their namespaces. It changes at each boot.
///
/// Where the kernel's boot id cannot be read it is the host name, and so never the same empty text on every machine.
pub fn machine_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        Ok(id) if !id.trim().is_empty() => id.trim().to_owned(),
        _ => rustix::system::uname().nodename().to_string_lossy().into_owned(),
    });
    &ID
}

/// Whether the far end of an established TCP connection is in this network namespace.
///
/// It is if its address is one of our own addresses, since the handshake's replies to such an address never leave the
/// machine. If the addresses cannot be listed, the answer is no.
pub fn is_from_this_machine(local: SocketAddr, peer: SocketAddr) -> bool {
    let source = peer.ip().to_canonical();
    if source.is_loopback() || source == local.ip().to_canonical() {
        return true;
    }
    // A link-local address of ours on one link may be a neighbour's on another.
    let link = match (source, peer) {
        (IpAddr::V6(ip), SocketAddr::V6(peer)) if ip.is_unicast_link_local() => Some(peer.scope_id()),
        _ => None,
    };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.iter().any(|interface| interface.ip() == source && (link.is_none() || interface.index == link))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_ours(local: &str, peer: &str) -> bool {
        is_from_this_machine(local.parse().unwrap(), peer.parse().unwrap())
    }

    #[test]
    fn loopback_and_our_own_address_are_this_machine_in_every_form() {
        assert!(is_ours("127.0.0.1:1", "127.0.0.2:2"));
        assert!(is_ours("[::1]:1", "[::1]:2"));
        assert!(is_ours("[::ffff:203.0.113.1]:1", "[::ffff:127.0.0.1]:2"));
        assert!(is_ours("203.0.113.1:1", "[::ffff:203.0.113.1]:2"));
    }

    #[test]
    fn a_neighbour_is_not_this_machine_even_at_a_loopback_listener() {
        assert!(!is_ours("203.0.113.1:1", "203.0.113.2:2"));
        assert!(!is_ours("127.0.0.1:1", "203.0.113.2:2"));
        assert!(!is_ours("[2001:db8::1]:1", "[2001:db8::2]:2"));
    }
}
