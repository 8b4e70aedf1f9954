//! A connection's handshake, from either end.

use polyrail_proto::LaneId;
use polyrail_proto::handshake::{Dialler, Listener, Nonce, message_size};
use polyrail_proto::limits::MAX_INBOUND_LANES;
use polyrail_proto::pairing::{Failure, FailureKind};
use polyrail_proto::wire::WireError;

use super::inbound::Inbound;
use super::stream::Stream;
use super::{Broken, Lane};
use crate::link::Link;
use crate::shared::Shared;

pub(crate) fn nonce() -> std::io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(nonce)
}

/// The next handshake message, if all of it has come.
fn next_message(stream: &mut Stream) -> Result<Option<Vec<u8>>, Broken> {
    stream.flush()?;
    loop {
        let buffered = stream.rx.buffered();
        if let Some(message) = message_size(buffered)?.and_then(|size| buffered.get(..size)).map(<[u8]>::to_vec) {
            stream.rx.consume(message.len());
            return Ok(Some(message));
        }
        if !stream.fill()? {
            return Ok(None);
        }
    }
}

#[derive(Default)]
pub(super) struct Dialling {
    pub connected: bool,
    dialler: Option<Dialler>,
}

impl Dialling {
    /// Returns whether the lane is open.
    pub fn advance(&mut self, shared: &Shared, link: &Link, lane: LaneId, stream: &mut Stream) -> Result<bool, Broken> {
        if !self.connected && stream.channel.is_connected() {
            self.connected = true;
            link.replied(shared, lane, [].into_iter())?;
        }
        while let Some(message) = next_message(stream)? {
            let Some(dialler) = &self.dialler else {
                let (dialler, hello) =
                    Dialler::hello(shared.identity(), nonce()?, Some((lane, link.incarnation)), &message)?;
                stream.tx.bytes.extend(hello);
                self.dialler = Some(dialler);
                continue;
            };
            let card = dialler.finish(shared.identity(), &message)?;
            link.opened(shared, lane);
            link.learn(shared, card.into(), None);
            return Ok(true);
        }
        Ok(false)
    }
}

/// `None` once a guest that came for the card has it.
pub(super) struct Accepting(Option<Listener>);

impl Accepting {
    pub fn greet(shared: &Shared, stream: &mut Stream) -> std::io::Result<Self> {
        let (listener, greeting) = Listener::greet(shared.identity(), nonce()?);
        stream.tx.bytes.extend(greeting);
        Ok(Self(Some(listener)))
    }

    /// Returns the lane's next role, once the guest has been admitted.
    pub fn advance(&mut self, shared: &Shared, lane: &Lane, stream: &mut Stream) -> Result<Option<Inbound>, Broken> {
        let Some(hello) = next_message(stream)? else { return Ok(None) };
        let listener = self.0.take().ok_or(WireError::Malformed("second hello"))?;
        let card = shared.roster.card();
        let welcomed = listener.welcome(shared.identity(), &card.encode(), &hello).and_then(|(guest, welcome)| {
            let transport = lane.rail.transport();
            let objection = match guest.lane {
                None => return Ok((guest, welcome)),
                Some(_) if !shared.settings.allows(transport) => format!("POLYRAIL_TRANSPORTS leaves {transport} out"),
                Some(id) if shared.guests.admit(lane.key, guest.incarnation, id) => return Ok((guest, welcome)),
                Some(_) => format!("the listener holds its limit of {MAX_INBOUND_LANES} lanes"),
            };
            Err(Failure::new(FailureKind::Full, objection))
        });
        let (guest, welcome) = match welcomed {
            Ok(welcomed) => welcomed,
            Err(failure) => {
                stream.tx.bytes.extend(Listener::refusal(&failure));
                stream.flush()?;
                return Err(failure.into());
            }
        };
        stream.tx.bytes.extend(welcome);
        let Some(id) = guest.lane else {
            // A guest that came for the card hangs up when it has it.
            return Ok(stream.flush().map(|_| None)?);
        };
        Ok(Some(Inbound::new(guest, id, card.revision)))
    }
}
