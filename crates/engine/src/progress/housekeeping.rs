//! What the timer and the kernel's news of interfaces set off. An idle engine has no timer running.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

use rustix::net::netlink::SocketAddrNetlink;
use socket2::{Domain, Type};

use super::{Key, Poller, Source};
use crate::fork::Unshared;
use crate::rail::Socket;
use crate::shared::Shared;

pub(super) fn on_timer(shared: &Shared) {
    shared.poller.reset_alarm();
    let now = shared.now();
    shared.attendant.take_back_if_left(shared, now);
    for link in shared.links.due(shared, now) {
        link.tend(shared);
        shared.links.retire_if_unused(shared, &link);
    }
    if shared.take_tidying(now) {
        tidy(shared);
    }
}

fn tidy(shared: &Shared) {
    let mut again = shared.guests.expire(shared);
    for (key, source) in shared.poller.sources() {
        match source {
            Source::Lane(lane) => again |= lane.tidy(),
            Source::Listener(_, socket) => shared.poller.listen_again(key, &socket),
            _ => {}
        }
    }
    if again {
        shared.tidy_soon();
    }
}

/// Subscribes to changes of links and addresses, so that a pulled cable is known at once and a new rail joins.
pub(crate) fn watch_interfaces(poller: &Poller) -> io::Result<()> {
    let socket = socket2::Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW.nonblocking(), None)?;
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
    let socket = Arc::new(Unshared::new(socket));
    poller.listen(&socket, Source::Interfaces(Arc::clone(&socket))).map(drop)
}

pub(super) fn interfaces_changed(shared: &Shared, key: Key, socket: &Socket) {
    // The news is only a cue to look again, so none of it needs reading and none can be missed.
    while socket.recv(&mut [MaybeUninit::uninit()]).is_ok() {}
    shared.poller.listen_again(key, socket);
    if !shared.roster.rescan(&shared.poller) {
        return;
    }
    for link in shared.links.all() {
        link.rails_changed(shared);
    }
    for (_, source) in shared.poller.sources() {
        if let Source::Lane(lane) = source
            && lane.dialled.is_none()
        {
            lane.custody.add_work();
            lane.custody.rouse(&shared.poller);
        }
    }
}
