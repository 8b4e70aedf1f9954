//! The one parser for addresses.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};

use super::error::{Error, ErrorKind};
use crate::base::error::Result;

/// Resolves `host`, `host:port`, `[v6]:port` or a bare IPv6 address, with or without a `%zone`.
/// The port is zero if none is given. It is for Polyrail's other crates, and not stable.
#[doc(hidden)]
pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    if let Some((_, place)) = address.rsplit_once('@') {
        // What stands before the sign may be a password.
        let message = format!("the address that ends in {place:?} is not usable: it cannot name a user or a password");
        return Err(Error::new(ErrorKind::BadAddress, message));
    }
    let bad = |why: &str| Error::new(ErrorKind::BadAddress, format!("{address:?} is not a usable address: {why}"));
    let is_v6 = |host: &str| host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
    let text = address.trim();
    let (host, port) = match text.strip_prefix('[').map(|rest| rest.split_once(']')) {
        Some(Some((host, ""))) if is_v6(host) => (host, None),
        Some(Some((host, port))) if is_v6(host) && port.starts_with(':') => (host, Some(&port[1..])),
        Some(_) => return Err(bad("brackets hold an IPv6 address, as in [::1]:7000")),
        None if is_v6(text) => (text, None),
        None => text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port))),
    };
    let port = match port {
        None => 0,
        Some(port) if port.contains(':') => {
            return Err(bad("an IPv6 address with a port needs brackets, as in [::1]:7000"));
        }
        Some(port) => port.parse().map_err(|_| bad("the port must be a number from 0 to 65535"))?,
    };
    if host.is_empty() {
        return Err(bad("it names no host"));
    }
    // The resolver reads "7000" and "10.1" as IPv4 addresses, which nobody means.
    if host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') && host.parse::<std::net::Ipv4Addr>().is_err() {
        return Err(bad("an IPv4 address has four numbers up to 255, and a port follows a colon"));
    }
    let found = (host, port).to_socket_addrs().map_err(|error| bad(&error.to_string()))?;
    let mut found: Vec<_> = found.map(canonical).collect();
    found.dedup();
    if found.is_empty() { Err(bad("the name has no address")) } else { Ok(found) }
}

/// Adds `port` to a valid address that names none. It is for Polyrail's other crates, and not stable.
#[doc(hidden)]
pub fn with_port(address: &str, port: u16) -> String {
    let address = address.trim();
    match address.matches(':').count() {
        _ if address.ends_with(']') => format!("{address}:{port}"),
        0 => format!("{address}:{port}"),
        2.. if !address.starts_with('[') => format!("[{address}]:{port}"),
        _ => address.to_owned(),
    }
}

/// An IPv4 address as itself, where a dual-stack socket shows it as IPv6.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    let ip = address.ip().to_canonical();
    if ip.is_ipv4() { SocketAddr::new(ip, address.port()) } else { address }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_without_a_port_get_the_default() {
        let bare = ["node1", "10.0.0.1", "::1", "[::1]", "fe80::1%eth0"].map(|address| with_port(address, 7440));
        assert_eq!(bare, ["node1:7440", "10.0.0.1:7440", "[::1]:7440", "[::1]:7440", "[fe80::1%eth0]:7440"]);
        for address in ["node1:80", "10.0.0.1:0", "[::1]:0"] {
            assert_eq!(with_port(address, 7440), address);
        }
    }
}
