//! Keeping a link's routes in step with the peer's card and with our own rails.

use std::net::SocketAddr;
use std::sync::Arc;

use polyrail_proto::limits::MAX_RAILS;
use polyrail_proto::wire::Card;

use super::state::{Link, State};
use crate::base::sync::lock;
use crate::lane::context::Context;

impl Link {
    pub fn card(&self) -> Arc<Card> {
        Arc::clone(&lock(&self.state).card)
    }

    /// Takes in a card of the peer if it is newer than ours, and the address where the peer gave it.
    pub fn learn(&self, context: &Context, card: Arc<Card>, dialled: Option<SocketAddr>) {
        self.report(context, |state, _| {
            if dialled.is_some() && state.dialled.is_none() {
                state.dialled = dialled;
                state.update_topology(context);
            }
            if card.incarnation == self.incarnation && card.revision > state.card.revision {
                state.replace_card(context, card);
            }
        });
    }

    pub fn rails_changed(&self, context: &Context) {
        self.report(context, |state, _| state.update_topology(context));
        self.act(context);
    }
}

impl State {
    fn replace_card(&mut self, context: &Context, card: Arc<Card>) {
        self.withdrawn.splice(..0, self.card.rails.iter().cloned());
        let mut known: Vec<_> = card.rails.iter().map(|rail| rail.name.clone()).collect();
        self.withdrawn.retain(|rail| {
            let is_new = known.len() < MAX_RAILS && !known.contains(&rail.name);
            if is_new {
                known.push(rail.name.clone());
            }
            is_new
        });
        self.card = card;
        self.update_topology(context);
    }

    /// With no lane left, the peer cannot tell us that a rail has come back, so we try them all.
    /// The next card that it gives us replaces this guess.
    pub fn recall_withdrawn_rails(&mut self, context: &Context) {
        if !self.withdrawn.is_empty() && self.initiator.pairs().iter().all(|pair| pair.up == 0) {
            let rails = self.card.rails.iter().cloned().chain(self.withdrawn.drain(..)).collect();
            self.card = Arc::new(Card { rails, revision: 0, ..Card::clone(&self.card) });
            self.update_topology(context);
        }
    }

    fn update_topology(&mut self, context: &Context) {
        self.initiator.set_topology(&context.rails.topology(&self.card, self.dialled));
    }
}
