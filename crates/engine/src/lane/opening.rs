//! A connection's handshake, from either end.

use std::io;

use polyrail_proto::LaneId;
use polyrail_proto::handshake::{Dialler, Listener, PROTOCOL, Terms, message_size};
use polyrail_proto::limits::{MAX_CARD_BYTES, MAX_INBOUND_LANES};
use polyrail_proto::pairing::{Failure, FailureKind, Route};
use polyrail_proto::target::Receipts;
use polyrail_proto::wire::{Transport, WireError};

use super::inbound::Inbound;
use super::stream::Stream;
use super::{Broken, Lane};
use crate::link::Link;
use crate::rail::FabricChannel;
use crate::shared::Shared;
use crate::token::{admit_without_token, nonce};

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

/// Why the far end of a connection is not trusted, if it is on another machine which nothing in the settings admits.
/// A token admits whoever proves it, and the handshake sees to that.
fn stranger(shared: &Shared, stream: &Stream) -> io::Result<Option<String>> {
    if shared.settings.token.is_some() || shared.settings.no_token {
        return Ok(None);
    }
    let socket = stream.channel.socket();
    // The host rail's Unix sockets have no such addresses, and only this machine can reach them.
    let Some(local) = socket.local_addr()?.as_socket() else { return Ok(None) };
    let peer = socket.peer_addr()?.as_socket().ok_or(io::ErrorKind::NotConnected)?;
    Ok(admit_without_token(&PROTOCOL, local, peer).err())
}

/// The channel that a lane moves to after its handshake, on our rail of this name.
fn berth(shared: &Shared, lane: &Lane, transport: Transport, rail: &str, stream: &Stream) -> io::Result<FabricChannel> {
    let fabric = shared.roster.fabric(transport).ok_or(io::ErrorKind::Unsupported)?;
    let lane = shared.poller.lane(lane.key).ok_or(io::ErrorKind::NotConnected)?;
    fabric.berth(rail, stream.channel.socket(), &lane)
}

pub(super) struct Dialling {
    pub connected: bool,
    dialler: Option<Dialler>,
    /// The route, if it is on a fabric, and from the hello to the welcome its channel.
    fabric: Option<Box<(Route, Option<FabricChannel>)>>,
    welcomed: bool,
}

impl Dialling {
    pub fn new(route: &Route) -> Self {
        let fabric = route.transport.is_fabric().then(|| Box::new((route.clone(), None)));
        Self { connected: false, dialler: None, fabric, welcomed: false }
    }

    /// Returns whether the lane is open.
    pub fn advance(
        &mut self,
        shared: &Shared,
        lane: &Lane,
        link: &Link,
        id: LaneId,
        stream: &mut Stream,
    ) -> Result<bool, Broken> {
        if !self.connected && stream.channel.is_connected() {
            self.connected = true;
            link.replied(shared, id, [].into_iter())?;
        }
        while !self.welcomed {
            let Some(message) = next_message(stream)? else { return Ok(false) };
            let Some(dialler) = &self.dialler else {
                let (dialler, mut hello) =
                    Dialler::hello(shared.identity(), nonce()?, Some((id, link.incarnation)), &message)?;
                if let Some((route, channel)) = self.fabric.as_deref_mut() {
                    let channel = channel.insert(berth(shared, lane, route.transport, &route.local, stream)?);
                    hello = channel.terms(route.transport.to_string(), route.remote.clone()).attach(&hello);
                }
                stream.tx.bytes.extend(hello);
                self.dialler = Some(dialler);
                continue;
            };
            link.learn(shared, dialler.finish(shared.identity(), &message)?.into(), None);
            if let Some(mut channel) = self.fabric.as_mut().and_then(|fabric| fabric.1.take()) {
                channel.join(&Terms::of(&message)?.ok_or(WireError::Malformed("welcome"))?)?;
                // A key would let the listener read all of a region, which it could not do by dialling us.
                if stranger(shared, stream)?.is_some() {
                    channel.lend_nothing();
                }
                stream.channel = Box::new(channel);
            }
            self.welcomed = true;
        }
        // A lane on a fabric opens only once a message has crossed that each way.
        if self.fabric.is_some() && !stream.fill()? && !stream.channel.is_connected() {
            return Ok(false);
        }
        link.opened(shared, id);
        Ok(true)
    }
}

/// Moves a lane that has been welcomed onto the fabric that its dialler asks for, and sends the welcome.
fn move_to_fabric(shared: &Shared, lane: &Lane, stream: &mut Stream, terms: &Terms, welcome: &[u8]) -> io::Result<()> {
    let transport = terms.transport.parse().map_err(io::Error::other)?;
    let join = || {
        let mut channel = berth(shared, lane, transport, &terms.rail, stream)?;
        channel.join(terms).map(|()| channel)
    };
    // Joining may have to close the endpoint, and then needs a new one.
    let channel =
        join().or_else(|error| if error.kind() == io::ErrorKind::Interrupted { join() } else { Err(error) })?;
    stream.tx.bytes.extend(channel.terms(terms.transport.clone(), terms.rail.clone()).attach(welcome));
    // It must go in one piece, since nothing more is sent this way. The probes that come later want prompt answers.
    stream.channel.socket().set_send_buffer_size(4 * MAX_CARD_BYTES)?;
    if !stream.flush()? {
        return Err(io::Error::other("the welcome did not fit its socket"));
    }
    stream.channel.socket().set_tcp_quickack(true)?;
    stream.channel = Box::new(channel);
    Ok(())
}

/// The kind and the name of the rail that a lane has come to.
fn rail_of(shared: &Shared, lane: &Lane, stream: &Stream, terms: Option<Terms>) -> (Transport, String) {
    if let Some(on_fabric) = terms.and_then(|terms| Some((terms.transport.parse().ok()?, terms.rail))) {
        return on_fabric;
    }
    let transport = lane.rail.transport();
    let here = stream.channel.socket().local_addr().ok().and_then(|address| address.as_socket());
    let Some(here) = here.map(|address| address.ip().to_canonical()) else { return (transport, transport.to_string()) };
    let mut rails = shared.roster.usable().into_iter().filter(|rail| rail.transport == transport);
    let found = rails.find(|rail| rail.addresses.iter().any(|net| net.addr() == here));
    (transport, found.map_or_else(|| if here.is_loopback() { "lo" } else { "any" }.to_owned(), |rail| rail.name))
}

fn refuse(stream: &mut Stream, failure: Failure) -> Broken {
    stream.tx.bytes.extend(Listener::refusal(&failure));
    _ = stream.flush();
    failure.into()
}

/// `None` once a guest that came for the card has it.
pub(super) struct Accepting(Option<Listener>);

impl Accepting {
    pub fn greet(shared: &Shared, stream: &mut Stream) -> io::Result<Self> {
        let (listener, greeting) = Listener::greet(shared.identity(), nonce()?);
        stream.tx.bytes.extend(greeting);
        Ok(Self(Some(listener)))
    }

    /// Returns the lane's next role, once the guest has been admitted.
    pub fn advance(&mut self, shared: &Shared, lane: &Lane, stream: &mut Stream) -> Result<Option<Inbound>, Broken> {
        let Some(hello) = next_message(stream)? else { return Ok(None) };
        let listener = self.0.take().ok_or(WireError::Malformed("second hello"))?;
        if let Some(objection) = stranger(shared, stream)? {
            return Err(refuse(stream, Failure::new(FailureKind::Unauthorized, objection)));
        }
        let card = shared.roster.card();
        let welcomed = listener.welcome(shared.identity(), &card.encode(), &hello).and_then(|(guest, welcome)| {
            let terms = Terms::of(&hello)?.filter(|_| guest.lane.is_some());
            let transport =
                terms.as_ref().and_then(|terms| terms.transport.parse().ok()).unwrap_or(lane.rail.transport());
            let objection = match guest.lane {
                None => return Ok((guest, welcome, terms)),
                Some(_) if !shared.settings.allows(transport) => format!("POLYRAIL_TRANSPORTS leaves {transport} out"),
                Some(id) if shared.guests.admit(lane.key, guest.incarnation, id) => return Ok((guest, welcome, terms)),
                Some(_) => format!("the listener holds its limit of {MAX_INBOUND_LANES} lanes"),
            };
            Err(Failure::new(FailureKind::Full, objection))
        });
        let (guest, welcome, terms) = welcomed.map_err(|failure| refuse(stream, failure))?;
        match (&terms, guest.lane) {
            (Some(terms), Some(id)) => move_to_fabric(shared, lane, stream, terms, &welcome).map_err(|error| {
                shared.guests.depart(shared, guest.incarnation, id, Receipts::default());
                refuse(stream, Failure::new(FailureKind::Full, format!("cannot use {:?}: {error}", terms.rail)))
            })?,
            _ => stream.tx.bytes.extend(welcome),
        }
        let Some(id) = guest.lane else {
            // A guest that came for the card hangs up when it has it.
            return Ok(stream.flush().map(|_| None)?);
        };
        let meter = shared.meters.as_ref().map(|meters| {
            let (transport, rail) = rail_of(shared, lane, stream, terms);
            meters.rail(&guest.name, transport, &rail)
        });
        Ok(Some(Inbound::new(guest, id, card.revision, meter)))
    }
}
