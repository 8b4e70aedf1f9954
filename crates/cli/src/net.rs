//! Starting an engine for either end of a command.

use std::net::SocketAddr;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use polyrail::{Engine, ErrorKind, Peer, Settings};

const DEFAULT_PORT: u16 = 7440;
pub const EVERY_INTERFACE: &str = "0.0.0.0";

/// Read once, so that a misspelt variable is reported once.
pub fn settings() -> Result<Settings> {
    static SETTINGS: LazyLock<polyrail::Result<Settings>> = LazyLock::new(Settings::from_env);
    Ok(SETTINGS.clone()?)
}

/// Adds the default port to a valid address that names none.
fn with_port(address: &str) -> String {
    let address = address.trim();
    match address.matches(':').count() {
        _ if address.ends_with(']') => format!("{address}:{DEFAULT_PORT}"),
        0 => format!("{address}:{DEFAULT_PORT}"),
        2.. if !address.starts_with('[') => format!("[{address}]:{DEFAULT_PORT}"),
        _ => address.to_owned(),
    }
}

fn is_loopback(addresses: &[SocketAddr]) -> bool {
    addresses.iter().all(|address| address.ip().is_loopback())
}

/// Starts an engine that accepts peers.
pub fn listen(address: &str, no_token: bool) -> Result<Engine> {
    check_token(address, no_token)?;
    Ok(Engine::builder().settings(settings()?).listen(with_port(address)).start()?)
}

/// Listening beyond loopback takes a token, or the user's word that none is wanted.
pub fn check_token(address: &str, no_token: bool) -> Result<()> {
    let is_private = is_loopback(&polyrail::resolve(address)?);
    let has_token = settings()?.token.is_some();
    if has_token && no_token {
        bail!("--no-token contradicts POLYRAIL_TOKEN, which is set; drop one of them");
    }
    if !has_token && !no_token && !is_private {
        bail!(
            "listening on {address} without a token would let in anyone who can reach this machine; \
             set POLYRAIL_TOKEN to the same secret on both machines, or pass --no-token"
        );
    }
    Ok(())
}

/// Starts an engine that accepts nobody, on loopback alone if that is where `address` is, and connects it.
pub fn dial(address: &str) -> Result<(Engine, Peer)> {
    let targets = polyrail::resolve(address)?;
    let address = with_port(address);
    let mut builder = Engine::builder().settings(settings()?).dial_only();
    if is_loopback(&targets) {
        builder = builder.listen(if targets.iter().any(SocketAddr::is_ipv4) { "127.0.0.1" } else { "::1" });
    }
    let engine = builder.start()?;
    match engine.connect(&address) {
        Err(error) if error.kind() == ErrorKind::Unreachable => {
            bail!("{error}; is `polyrail serve` or `polyrail bench --listen` running there?")
        }
        outcome => Ok((engine, outcome?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_without_a_port_get_the_default() {
        let bare = ["node1", "10.0.0.1", "::1", "[::1]", "fe80::1%eth0"].map(with_port);
        assert_eq!(bare, ["node1:7440", "10.0.0.1:7440", "[::1]:7440", "[::1]:7440", "[fe80::1%eth0]:7440"]);
        for address in ["node1:80", "10.0.0.1:0", "[::1]:0"] {
            assert_eq!(with_port(address), address);
        }
    }
}
