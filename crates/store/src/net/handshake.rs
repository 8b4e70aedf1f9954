//! The three frames that open a connection: the master's greeting, the caller's hello, and the verdict.
//!
//! Each side proves the token with an HMAC over both nonces. The caller goes first, so that a stranger gets nothing to
//! guess against. The greeting and the hello begin alike in every version, so that each end can name the other's.

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::wire::VERSION;
use crate::{Error, ErrorKind, Result};

/// The longest frame of a handshake.
pub const MAX_HANDSHAKE: usize = 2048;

const MAGIC: [u8; 4] = *b"PRst";
const CALLER: &[u8] = b"polyrail store caller";
const MASTER: &[u8] = b"polyrail store master";

/// A greeting, or a hello.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opening {
    magic: [u8; 4],
    /// The lowest and the highest wire version that the sender speaks.
    pub versions: [u32; 2],
    nonce: [u8; 16],
    proof: Vec<u8>,
}

/// The master's last word.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    /// Why the caller is turned away.
    Refused(String),
    /// The caller is admitted.
    Accepted {
        /// Of the token.
        proof: Vec<u8>,
        /// Whether messages may follow.
        role: Role,
    },
}

/// What a master is to its callers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// It leads, and the others of its cluster stand by.
    Elected,
    /// It leads, and knows of no other. Of several, callers choose the lowest: the one that has run longest.
    Alone((u64, u64)),
    /// It stands by. The address is the leader's, if it knows that.
    Standby(Option<String>),
}

fn mac(token: &str, role: &[u8], greeting: &Opening, hello: &Opening) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(token.as_bytes()).expect("HMAC takes a key of any length");
    mac.chain_update(role).chain_update(greeting.nonce).chain_update(hello.nonce)
}

fn prove(token: Option<&str>, role: &[u8], greeting: &Opening, hello: &Opening) -> Vec<u8> {
    token.map_or(Vec::new(), |token| mac(token, role, greeting, hello).finalize().into_bytes().to_vec())
}

fn compare_versions(master: [u32; 2], caller: [u32; 2]) -> std::result::Result<(), String> {
    if master == caller {
        return Ok(());
    }
    Err(format!("the master speaks wire version {} and its caller speaks version {}", master[1], caller[1]))
}

impl Opening {
    /// A greeting with a fresh nonce.
    pub fn new() -> Result<Self> {
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce).map_err(|error| Error::system("get random numbers", error))?;
        Ok(Self { magic: MAGIC, versions: [VERSION; 2], nonce, proof: Vec::new() })
    }

    /// Whether it comes from the store at all.
    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }

    /// The hello that answers this greeting.
    pub fn hello(&self, token: Option<&str>) -> Result<Self> {
        let hello = Self::new()?;
        Ok(Self { proof: prove(token, CALLER, self, &hello), ..hello })
    }

    /// The verdict on the hello that answered this greeting. `needs_no_token` counts only if there is none.
    pub fn judge(&self, hello: &Self, token: Option<&str>, needs_no_token: bool, role: Role) -> Verdict {
        if let Err(why) = compare_versions(self.versions, hello.versions) {
            return Verdict::Refused(why);
        }
        Verdict::Refused(match (token, hello.proof.is_empty()) {
            (None, false) => "the caller has a token (POLYRAIL_TOKEN) and the master has none".into(),
            (None, true) if !needs_no_token => {
                "the master admits only its own machine; set POLYRAIL_TOKEN to the same secret on both".into()
            }
            (Some(_), true) => "the master wants a token (POLYRAIL_TOKEN) and the caller has none".into(),
            (Some(token), false) if mac(token, CALLER, self, hello).verify_slice(&hello.proof).is_err() => {
                "the tokens (POLYRAIL_TOKEN) of the master and the caller differ".into()
            }
            _ => return Verdict::Accepted { proof: prove(token, MASTER, self, hello), role },
        })
    }

    pub(crate) fn check_version(&self) -> Result<()> {
        compare_versions(self.versions, [VERSION; 2]).map_err(|why| Error::new(ErrorKind::Version, why))
    }

    /// Checks the verdict that followed this greeting.
    pub(crate) fn accept(&self, hello: &Self, token: Option<&str>, verdict: Verdict) -> Result<Role> {
        let unauthorized = |why: String| Err(Error::new(ErrorKind::Unauthorized, why));
        match verdict {
            Verdict::Refused(why) => unauthorized(why.escape_debug().to_string()),
            Verdict::Accepted { proof, .. }
                if token.is_some_and(|token| mac(token, MASTER, self, hello).verify_slice(&proof).is_err()) =>
            {
                unauthorized("the master does not know the token".into())
            }
            Verdict::Accepted { role, .. } => Ok(role),
        }
    }
}
