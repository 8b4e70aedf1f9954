//! Exchanges of values between all PEs, through the launcher's table of keys.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::launcher::Launcher;

/// The exchanges of one job. Every PE must make the same ones in the same order.
pub struct Exchanges {
    pub launcher: &'static dyn Launcher,
    /// How many jobs this process has started, with this one. It keeps their keys apart.
    pub generation: usize,
}

impl Exchanges {
    fn key(&self, name: &str) -> String {
        format!("polyrail{}{name}", self.generation)
    }

    /// Publishes our value, and returns that of each of `pes`.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        ours: &T,
        pes: impl Iterator<Item = usize>,
    ) -> io::Result<Vec<T>> {
        let key = self.key(name);
        let (me, _) = self.launcher.position();
        let ours = encode(ours)?;
        self.launcher.publish(&key, &ours)?;
        pes.map(|pe| if pe == me { decode(pe, &ours) } else { decode(pe, &self.launcher.look_up(&key, pe)?) }).collect()
    }

    /// Waits until every PE has got here, without the engine.
    pub fn barrier(&self, name: &str) -> io::Result<()> {
        self.launcher.publish(&self.key(name), &[])
    }
}

pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_allocvec(value).map_err(io::Error::other)
}

/// Decodes what `pe` has published.
pub fn decode<T: DeserializeOwned>(pe: usize, bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| {
        io::Error::other(format!("what PE {pe} published cannot be read; it may have another version: {error}"))
    })
}
