//! Connections to masters. Each keeps order both ways, may be held up for long, and may be cut at any point.

use std::collections::VecDeque;

use polyrail_store::internal::wire::{FromMaster, ToMaster};

use crate::checker::RemoveId;
use crate::world::{Event, Node, Time, World};

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Up,
    Down,
}

pub struct Link {
    pub master: usize,
    pub caller: Node,
    /// In both queues, `None` is the end of the connection.
    up: VecDeque<Option<ToMaster>>,
    down: VecDeque<Option<FromMaster>>,
    stalled: [Time; 2],
    /// Nothing more can be sent.
    is_cut: bool,
    pub master_has_closed: bool,
    /// Removes that their client gave up on, and that the master may yet carry out.
    pub abandoned: Vec<RemoveId>,
}

impl World {
    /// Reaches the leader, or sometimes a master that has been deposed.
    pub fn dial(&mut self, caller: Node) -> Option<usize> {
        let alive: Vec<_> = (0..self.masters.len()).filter(|it| self.masters[*it].directory.is_some()).collect();
        let master = self.random.choice(alive)?;
        let (up, down, abandoned) = (VecDeque::new(), VecDeque::new(), Vec::new());
        let (stalled, is_cut, master_has_closed) = ([0; 2], false, false);
        self.links.push(Link { master, caller, up, down, stalled, is_cut, master_has_closed, abandoned });
        Some(self.links.len() - 1)
    }

    pub fn send_up(&mut self, link: usize, message: Option<ToMaster>) {
        if !self.links[link].is_cut {
            self.links[link].up.push_back(message);
            self.dispatch(link, Way::Up);
        }
    }

    pub fn send_down(&mut self, link: usize, message: Option<FromMaster>) {
        if !self.links[link].is_cut {
            self.links[link].down.push_back(message);
            self.dispatch(link, Way::Down);
        }
    }

    fn dispatch(&mut self, link: usize, way: Way) {
        let latency = self.latency();
        self.after(latency, Event::Deliver(link, way));
    }

    /// Loses the later part of what is on its way. Each end may or may not be told.
    pub fn cut(&mut self, id: usize) {
        let link = &mut self.links[id];
        if link.is_cut {
            return;
        }
        let before = link.up.len() + link.down.len();
        link.up.truncate(self.random.usize(..=link.up.len()));
        link.down.truncate(self.random.usize(..=link.down.len()));
        if link.up.len() + link.down.len() < before {
            self.checker.see("a connection that lost messages");
        }
        if self.random.bool() {
            self.send_down(id, None);
        }
        // The master's keep-alive tells it in the end.
        let delay = if self.random.bool() { 0 } else { self.random.u64(..3_000_000) };
        self.stall(id, Way::Up, delay);
        self.send_up(id, None);
        self.links[id].is_cut = true;
    }

    pub fn stall(&mut self, link: usize, way: Way, time: Time) {
        self.links[link].stalled[way as usize] = self.now + time;
    }

    pub fn deliverable_at(&mut self, link: usize, way: Way) -> Time {
        let Link { master, caller, stalled, .. } = self.links[link];
        let (master, caller) = (self.masters[master].trouble, *self.trouble(caller));
        let receiver = if let Way::Up = way { master } else { caller };
        stalled[way as usize].max(receiver.paused).max(master.isolated).max(caller.isolated).max(caller.estranged)
    }

    pub fn deliver(&mut self, id: usize, way: Way) {
        let link = &mut self.links[id];
        let (master, caller) = (link.master, link.caller);
        match way {
            Way::Up => {
                let Some(message) = link.up.pop_front().filter(|_| !link.master_has_closed) else { return };
                self.trace(format_args!("{caller:?} to Master({master}) on {id}: {message:?}"));
                self.master_receives(master, id, message);
            }
            Way::Down => {
                let Some(message) = link.down.pop_front() else { return };
                self.trace(format_args!("Master({master}) to {caller:?} on {id}: {message:?}"));
                match caller {
                    Node::Holder(holder) => self.holder_receives(holder, id, message),
                    Node::Client(client) => self.client_receives(client, id, message),
                    Node::Master(_) => unreachable!("masters call nobody"),
                }
            }
        }
    }

    /// From now on the master does nothing that was asked on this connection.
    pub fn close_at_master(&mut self, link: usize) {
        self.links[link].master_has_closed = true;
        for remove in std::mem::take(&mut self.links[link].abandoned) {
            self.checker.end_remove(remove, false);
        }
    }
}
