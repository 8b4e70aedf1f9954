//! A lane's handshake, at the end that dials.

use std::sync::Arc;

use polyrail_proto::LaneId;
use polyrail_proto::handshake::{Dialler, PROTOCOL, Terms};
use polyrail_proto::initiator::{Offload, SliceLimits};
use polyrail_proto::pairing::Route;
use polyrail_proto::wire::{Transport, WireError};

use super::broken::Broken;
use super::buffered::Buffered;
use super::context::Context;
use super::events::LaneEvents;
use super::handshake::{next_message, stranger};
use crate::base::driver::DriverState;
use crate::base::keyring::Keys;
use crate::base::tls::Session;
use crate::base::token::nonce;
use crate::rail::seam::{FarEnd, Rail, Upgrade};

pub(super) struct Dialling {
    pub connected: bool,
    keys: Arc<Keys>,
    dialler: Option<Dialler>,
    /// Set if the lane is to move onto a fabric.
    pub fabric_route: Option<Box<Route>>,
    /// Its stream there, from the hello until it has joined the listener's.
    upgrade: Option<Box<dyn Upgrade>>,
    /// The hello, while it waits for that stream to be ready.
    unsent_hello: Option<Vec<u8>>,
    welcomed: bool,
}

impl Dialling {
    pub fn new(context: &Context, route: &Route) -> Self {
        let keys = context.keyring.current();
        let fabric_route = route.transport.is_fabric().then(|| Box::new(route.clone()));
        Self { connected: false, keys, dialler: None, fabric_route, upgrade: None, unsent_hello: None, welcomed: false }
    }

    /// Returns whether the lane is open.
    pub fn advance(
        &mut self,
        context: &Context,
        rail: &dyn Rail,
        driver: &Arc<DriverState>,
        link: &dyn LaneEvents,
        id: LaneId,
        wire: &mut Buffered,
    ) -> Result<bool, Broken> {
        if !self.connected && wire.stream.is_connected() {
            self.connected = true;
            link.replied(context, id, &mut Vec::new())?;
        }
        while !self.welcomed {
            if let (Some(route), Some(upgrade)) = (&self.fabric_route, &mut self.upgrade)
                && self.unsent_hello.is_some()
                && upgrade.is_ready()?
            {
                let terms = upgrade.terms(route.transport.to_string(), route.remote.clone());
                wire.tx.bytes.extend(terms.attach(&self.unsent_hello.take().unwrap_or_default()));
            }
            let Some(message) = next_message(wire)? else { return Ok(false) };
            let Some(dialler) = &self.dialler else {
                let (dialler, hello) =
                    Dialler::hello(context.identity(&self.keys), nonce()?, Some((id, link.incarnation())), &message)?;
                if let Some(keys) = self.keys.tls.as_ref().filter(|_| rail.transport() != Transport::Host) {
                    wire.encrypt(Session::dial(keys, &PROTOCOL, &message)?);
                }
                if let Some(route) = &self.fabric_route {
                    let far = FarEnd::Listener { incarnation: link.incarnation(), rail: &route.remote };
                    self.upgrade = Some(rail.upgrade(&route.local, driver, far)?);
                    self.unsent_hello = Some(hello);
                } else {
                    wire.tx.bytes.extend(hello);
                }
                self.dialler = Some(dialler);
                continue;
            };
            if self.unsent_hello.is_some() {
                return Err(WireError::Malformed("welcome before the hello").into());
            }
            link.card_received(context, dialler.finish(context.identity(&self.keys), &message)?);
            if let Some(upgrade) = &mut self.upgrade {
                upgrade.join(&Terms::of(&message)?.ok_or(WireError::Malformed("welcome"))?)?;
                // A key would let the listener read all of a region, which it could not do by dialling us.
                if stranger(context, wire)?.is_some() {
                    upgrade.export_nothing();
                }
            }
            self.welcomed = true;
        }
        if let Some(upgrade) = &mut self.upgrade
            && !upgrade.is_ready()?
        {
            // The listener has nothing more to say, but it may hang up.
            return if wire.fill()? { Err(WireError::Malformed("handshake").into()) } else { Ok(false) };
        }
        if let Some(upgrade) = self.upgrade.take() {
            wire.stream = upgrade.into_stream();
        }
        // A lane on a fabric opens only once a message has crossed that each way.
        if self.fabric_route.is_some() && !wire.fill()? && !wire.stream.is_connected() {
            return Ok(false);
        }
        let offload = wire.stream.one_sided().map_or(Offload::NONE, |device| device.offload());
        link.opened(context, id, SliceLimits { offload, long_queue: context.bulk_only, ..rail.slice_limits() });
        Ok(true)
    }
}
