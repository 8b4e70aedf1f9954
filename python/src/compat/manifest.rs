//! NIXL's "agent metadata": an engine's card, with some or all of its regions.

use polyrail::{Card, RemoteRegion};

use crate::error::{Error, Result};

const MAGIC: &[u8] = b"polyrail-agent-1";

pub struct Manifest {
    pub card: Card,
    /// Regions with an id below this that are not listed have been deregistered. Zero in a partial list.
    pub complete_below: u64,
    pub regions: Vec<RemoteRegion>,
}

impl Manifest {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(self.complete_below.to_le_bytes());
        bytes.extend((self.regions.len() as u64).to_le_bytes());
        for field in [self.card.to_bytes()].into_iter().chain(self.regions.iter().map(RemoteRegion::to_bytes)) {
            bytes.extend((field.len() as u64).to_le_bytes());
            bytes.extend(field);
        }
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Manifest> {
        let foreign = || Error::invalid("this is not Polyrail's agent metadata: both ends must run Polyrail");
        let mut reader = Reader(bytes.strip_prefix(MAGIC).ok_or_else(foreign)?);
        let (complete_below, count) = (reader.number()?, reader.number()?);
        let card = Card::from_bytes(reader.field()?)?;
        let regions = (0..count).map(|_| Ok(RemoteRegion::from_bytes(reader.field()?)?)).collect::<Result<_>>()?;
        if !reader.0.is_empty() {
            return Err(Error::invalid("the agent metadata has bytes after its end"));
        }
        Ok(Manifest { card, complete_below, regions })
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn number(&mut self) -> Result<u64> {
        let (number, rest) = self.0.split_first_chunk().ok_or_else(truncated)?;
        self.0 = rest;
        Ok(u64::from_le_bytes(*number))
    }

    fn field(&mut self) -> Result<&'a [u8]> {
        let len = self.number()?;
        self.0.split_off(..len as usize).ok_or_else(truncated)
    }
}

fn truncated() -> Error {
    Error::invalid("the agent metadata is truncated")
}
