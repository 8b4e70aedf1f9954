//! How the two ends of a connection prove that they know the cluster's token, without sending it.
//!
//! Each end sends an HMAC, keyed by the token, over its own label and a transcript that holds both ends' fresh nonces.
//! The dialler proves it first, so a stranger gets nothing from a listener to guess against. The engine and the store
//! frame their handshakes differently, and both use these rules.

use std::net::IpAddr;

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// Random bytes, fresh for each connection.
pub type Nonce = [u8; 16];

/// One end of a protocol's connections.
#[derive(Debug)]
pub struct Role {
    /// What refusals call it.
    pub name: &'static str,
    /// Begins what it signs, so that its proof is of no use to another role or in another protocol.
    pub label: &'static [u8],
}

/// The two ends of a protocol that is guarded by the token.
#[derive(Debug)]
pub struct Protocol {
    /// The end that connects.
    pub dialler: Role,
    /// The end that accepts.
    pub listener: Role,
}

impl Protocol {
    /// The proofs of one connection. Both ends must build the same `transcript`, and it must hold both nonces.
    pub fn proofs<'a>(&'a self, token: Option<&'a str>, transcript: Vec<u8>) -> Proofs<'a> {
        Proofs { protocol: self, token, transcript }
    }

    /// Why a listener without a token refuses a dialler at `address`, which is on another machine.
    pub fn stranger_refusal(&self, address: IpAddr) -> String {
        format!(
            "the {} has no token, so it admits only its own machine and not {address}; \
             set the same POLYRAIL_TOKEN on both",
            self.listener.name
        )
    }
}

/// Makes and checks the proofs of one connection. An end without a token sends an empty proof.
pub struct Proofs<'a> {
    protocol: &'a Protocol,
    token: Option<&'a str>,
    transcript: Vec<u8>,
}

impl Proofs<'_> {
    /// What the dialler sends.
    pub fn of_dialler(&self) -> Vec<u8> {
        self.sign(&self.protocol.dialler)
    }

    /// What the listener sends, once it has checked the dialler's proof.
    pub fn of_listener(&self) -> Vec<u8> {
        self.sign(&self.protocol.listener)
    }

    /// The listener's check: both ends have the same token, or neither has one. The error says why not.
    pub fn check_dialler(&self, proof: &[u8]) -> Result<(), String> {
        let dialler = self.protocol.dialler.name;
        let listener = self.protocol.listener.name;
        match self.mac(&self.protocol.dialler) {
            None if proof.is_empty() => Ok(()),
            None => Err(format!("the {dialler} has a token (POLYRAIL_TOKEN) and the {listener} has none")),
            Some(_) if proof.is_empty() => {
                Err(format!("the {listener} wants a token (POLYRAIL_TOKEN) and the {dialler} has none"))
            }
            Some(mac) => mac
                .verify_slice(proof)
                .map_err(|_| format!("the {listener}'s and the {dialler}'s tokens differ (POLYRAIL_TOKEN)")),
        }
    }

    /// The dialler's check: if it has a token, the listener knows it. The error says why not.
    pub fn check_listener(&self, proof: &[u8]) -> Result<(), String> {
        let listener = &self.protocol.listener;
        match self.mac(listener) {
            None => Ok(()),
            Some(mac) => mac
                .verify_slice(proof)
                .map_err(|_| format!("the {} does not know the token (POLYRAIL_TOKEN)", listener.name)),
        }
    }

    fn sign(&self, role: &Role) -> Vec<u8> {
        self.mac(role).map(|mac| mac.finalize().into_bytes().to_vec()).unwrap_or_default()
    }

    fn mac(&self, role: &Role) -> Option<Hmac<Sha256>> {
        let mac = Hmac::<Sha256>::new_from_slice(self.token?.as_bytes()).expect("HMAC takes a key of any length");
        Some(mac.chain_update(role.label).chain_update(&self.transcript))
    }
}
