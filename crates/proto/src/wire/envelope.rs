//! The wrapping of messages that are Protocol Buffers.

use super::{VERSION, WireError, within};

/// Wraps a message that stands alone: four bytes that say what it is, the version, and its length.
/// This layout is the same in every version, so that any two engines can name each other's.
pub(crate) struct Envelope {
    pub magic: &'static [u8; 4],
    pub what: &'static str,
    pub limit: usize,
}

impl Envelope {
    const PREFIX: usize = 10;

    pub fn seal(&self, message: &impl prost::Message) -> Vec<u8> {
        self.extend(&[], message)
    }

    /// Adds the fields of `more` to a sealed message.
    pub fn extend(&self, sealed: &[u8], more: &impl prost::Message) -> Vec<u8> {
        let body = [sealed.get(Self::PREFIX..).unwrap_or_default(), &more.encode_to_vec()].concat();
        [self.magic, &VERSION.to_le_bytes()[..], &(body.len() as u32).to_le_bytes(), &body].concat()
    }

    /// The size of the envelope that `bytes` begins, once enough of it is there to tell.
    pub fn size(&self, bytes: &[u8]) -> Result<Option<usize>, WireError> {
        if !self.magic.starts_with(&bytes[..bytes.len().min(4)]) {
            return Err(WireError::Malformed(self.what));
        }
        let Some(&[_, _, _, _, v0, v1, length @ ..]) = bytes.first_chunk::<{ Self::PREFIX }>() else {
            return Ok(None);
        };
        let version = u16::from_le_bytes([v0, v1]);
        if version != VERSION {
            return Err(WireError::Version(version));
        }
        let size = Self::PREFIX.saturating_add(u32::from_le_bytes(length) as usize);
        within(self.what, size, self.limit)?;
        Ok(Some(size))
    }

    pub fn open<M: prost::Message + Default>(&self, bytes: &[u8]) -> Result<M, WireError> {
        if self.size(bytes)? != Some(bytes.len()) {
            return Err(WireError::Malformed(self.what));
        }
        M::decode(&bytes[Self::PREFIX..]).map_err(|_| WireError::Malformed(self.what))
    }
}
