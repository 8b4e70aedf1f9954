//! A lane's handshake, at the end that listens.

use std::io;
use std::sync::Arc;

use polyrail_proto::handshake::{Listener, Terms};
use polyrail_proto::limits::{MAX_CARD_BYTES, MAX_INBOUND_LANES};
use polyrail_proto::pairing::{Failure, FailureKind};
use polyrail_proto::wire::{Transport, WireError};

use super::broken::Broken;
use super::buffered::Buffered;
use super::context::Context;
use super::handshake::{next_message, stranger};
use super::inbound::Inbound;
use crate::base::driver::DriverState;
use crate::base::token::nonce;

/// `None` once a dialler that came only for the card has it.
pub(super) struct Accepting(Option<Listener>);

impl Accepting {
    pub fn greet(context: &Context, wire: &mut Buffered) -> io::Result<Self> {
        let (listener, greeting) = Listener::greet(context.identity(), nonce()?);
        wire.tx.bytes.extend(greeting);
        Ok(Self(Some(listener)))
    }

    /// Returns the lane's next role, once its dialler has been admitted. It came by a rail of kind `accepted_by`.
    pub fn advance(
        &mut self,
        context: &Context,
        accepted_by: Transport,
        driver: &Arc<DriverState>,
        wire: &mut Buffered,
    ) -> Result<Option<Inbound>, Broken> {
        let Some(hello) = next_message(wire)? else { return Ok(None) };
        let listener = self.0.take().ok_or(WireError::Malformed("second hello"))?;
        if let Some(objection) = stranger(context, wire)? {
            return Err(refuse(wire, Failure::new(FailureKind::Unauthorized, objection)));
        }
        let card = context.rails.card();
        let welcomed = listener.welcome(context.identity(), &card.encode(), &hello);
        let (dialler, welcome) = welcomed.map_err(|failure| refuse(wire, failure))?;
        let terms = Terms::of(&hello).map_err(|error| refuse(wire, error.into()))?;
        let Some(lane) = dialler.lane else {
            // It hangs up when it has the card.
            wire.tx.bytes.extend(welcome);
            wire.flush()?;
            return Ok(None);
        };

        let full = |why: String| Failure::new(FailureKind::Full, why);
        let transport = terms.as_ref().and_then(|terms| terms.transport.parse().ok()).unwrap_or(accepted_by);
        if !context.settings.allows(transport) {
            return Err(refuse(wire, full(format!("POLYRAIL_TRANSPORTS leaves {transport} out"))));
        }
        let Some(session) = context.inbound_lanes.admit(driver.key, dialler.incarnation, lane) else {
            return Err(refuse(wire, full(format!("the listener holds its limit of {MAX_INBOUND_LANES} lanes"))));
        };
        match &terms {
            None => wire.tx.bytes.extend(welcome),
            Some(terms) => {
                if let Err(error) = move_to_fabric(context, driver, wire, terms, &welcome) {
                    context.inbound_lanes.closed(session, context.now());
                    return Err(refuse(wire, full(format!("cannot use {:?}: {error}", terms.rail))));
                }
            }
        }
        let meter = context.meters.as_ref().map(|meters| {
            let rail = terms.map_or_else(|| rail_name(context, transport, wire), |terms| terms.rail);
            meters.rail(&dialler.name, transport, &rail)
        });
        Ok(Some(Inbound::new(context, driver, dialler, session, card.revision, meter)))
    }
}

/// Moves a lane that has been admitted onto the fabric that its dialler asks for, and sends the welcome.
fn move_to_fabric(
    context: &Context,
    driver: &Arc<DriverState>,
    wire: &mut Buffered,
    terms: &Terms,
    welcome: &[u8],
) -> io::Result<()> {
    let transport = terms.transport.parse().map_err(io::Error::other)?;
    let rail = context.rails.kind(transport).ok_or(io::ErrorKind::Unsupported)?;
    let join = || {
        let mut upgrade = rail.upgrade(&terms.rail, driver, false)?;
        upgrade.join(terms).map(|()| upgrade)
    };
    // Joining may have to close the endpoint, and then needs a new one.
    let upgrade =
        join().or_else(|error| if error.kind() == io::ErrorKind::Interrupted { join() } else { Err(error) })?;
    wire.tx.bytes.extend(upgrade.terms(terms.transport.clone(), terms.rail.clone()).attach(welcome));
    // It must go in one piece, since nothing more is sent this way. The probes that come later want prompt answers.
    wire.stream.socket().set_send_buffer_size(4 * MAX_CARD_BYTES)?;
    if !wire.flush()? {
        return Err(io::Error::other("the welcome did not fit its socket"));
    }
    wire.stream.socket().set_tcp_quickack(true)?;
    wire.stream = upgrade;
    Ok(())
}

/// The name of the rail whose address a connection has come to.
fn rail_name(context: &Context, transport: Transport, wire: &Buffered) -> String {
    let here = wire.stream.socket().local_addr().ok().and_then(|address| address.as_socket());
    let Some(here) = here.map(|address| address.ip().to_canonical()) else { return transport.to_string() };
    let mut rails = context.rails.usable().into_iter().filter(|rail| rail.transport == transport);
    match rails.find(|rail| rail.addresses.iter().any(|net| net.addr() == here)) {
        Some(rail) => rail.name,
        None if here.is_loopback() => "lo".to_owned(),
        None => "any".to_owned(),
    }
}

fn refuse(wire: &mut Buffered, failure: Failure) -> Broken {
    wire.tx.bytes.extend(Listener::refusal(&failure));
    _ = wire.flush();
    failure.into()
}
