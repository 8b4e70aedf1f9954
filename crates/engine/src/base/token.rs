//! Who is admitted to a listener: whoever proves its token, or only this machine if it has none.

use std::io;
use std::net::SocketAddr;

use super::machine::is_from_this_machine;

pub use polyrail_proto::token::{Nonce, Proofs, Protocol, Role};

/// A fresh nonce from the kernel.
pub fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(nonce)
}

/// Refuses a connection from another machine, with the reason to tell it.
///
/// It is for a listener that has no token and was not told to admit everyone. One that has a token checks proofs.
pub fn admit_without_token(protocol: &Protocol, local: SocketAddr, peer: SocketAddr) -> Result<(), String> {
    if is_from_this_machine(local, peer) { Ok(()) } else { Err(protocol.stranger_refusal(peer.ip().to_canonical())) }
}
