//! A worker: it sleeps in the poller, spins on the lanes that woke it while they are busy, and gives them back.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use polyrail_proto::Time;
use polyrail_proto::pairing::{Failure, FailureKind};
use polyrail_proto::wire::Transport;

use super::housekeeping;
use super::placement::Seat;
use super::shared::Shared;
use crate::base::driver::Driver;
use crate::base::poller::{Key, Source};
use crate::base::socket::Socket;
use crate::base::spin::Spin;
use crate::lane::drive::Lane;
use crate::memory::guard;

#[derive(Default)]
struct Worker {
    held: Vec<(Arc<Lane>, Spin)>,
    ready: Vec<(Key, Source)>,
    seat: Seat,
}

/// Starts a worker, if the engine may have another.
pub(crate) fn add_worker(shared: &Arc<Shared>) -> io::Result<()> {
    let own = Arc::clone(shared);
    shared.workers.add(move || work(&own))
}

/// Runs until the engine closes, or has enough workers without this one.
fn work(shared: &Arc<Shared>) {
    shared.workers.idle.fetch_sub(1, Relaxed);
    let mut worker = Worker::default();
    while catch_unwind(AssertUnwindSafe(|| worker.run(shared))).is_err() {
        // Their state is suspect. Closing them makes their transfers go elsewhere instead of hanging.
        for (lane, _) in worker.held.drain(..) {
            lane.close(shared, Failure::new(FailureKind::Lost, "its worker panicked"));
        }
        shared.poller.wake_by(shared.now(), shared.now());
    }
    shared.placement.follow(&mut worker.seat, None);
}

impl Worker {
    fn run(&mut self, shared: &Arc<Shared>) {
        let mut last_turn = shared.now();
        let mut spin = Spin::new(last_turn);
        loop {
            let others_idle = shared.workers.idle.load(Relaxed) > 0;
            let has_slept = self.held.is_empty();
            if has_slept {
                shared.workers.idle.fetch_add(1, Relaxed);
                shared.poller.wait(1, shared.workers.patience(), &mut self.ready);
                shared.workers.idle.fetch_sub(1, Relaxed);
                if self.ready.is_empty() && shared.workers.try_to_end() {
                    return;
                }
            } else if !others_idle {
                shared.poller.wait(usize::MAX, Some(Duration::ZERO), &mut self.ready);
            } else {
                // An idle worker serves these better than we can beside our own.
                self.held.drain(1..).for_each(|(lane, _)| lane.sleep(shared, Driver::Worker));
            }
            // A worker never blocks a fault's signal, but the program may have replaced the handler.
            guard::is_ready(if has_slept { shared.now() } else { last_turn });
            while let Some((key, source)) = self.ready.pop() {
                match source {
                    Source::Lane => {
                        if let Some(lane) = shared.lanes.get(key).filter(|lane| lane.driver.take_for_worker()) {
                            self.hold(lane, Spin::new(shared.now()));
                        }
                    }
                    Source::Device(device) => {
                        if let Some(lane) = Arc::clone(&device).ready(key).and_then(|lane| shared.lanes.get(lane)) {
                            self.hold(lane, Spin::new(shared.now()));
                        }
                        if device.take_change() {
                            housekeeping::rescan(shared);
                        }
                    }
                    Source::Listener(transport, socket) => accept(shared, key, transport, &socket),
                    Source::Interfaces(socket) => housekeeping::interfaces_changed(shared, key, &socket),
                    Source::Timer => housekeeping::on_timer(shared),
                    Source::Stop => return,
                }
            }
            let (progress, now) = self.drive(shared);
            last_turn = now;
            if progress && shared.workers.are_short() && self.is_overloaded(now) {
                // Without it, the workers that there are go on sharing the lanes.
                _ = add_worker(shared);
            }
            spin.turn(progress || self.held.is_empty(), now);
        }
    }

    /// Whether it has bulk to move, or takes turns between lanes.
    fn is_overloaded(&self, now: Time) -> bool {
        self.held.len() > 1 || self.held.iter().any(|(lane, _)| lane.carries_bulk(now))
    }

    fn hold(&mut self, lane: Arc<Lane>, spin: Spin) {
        self.held.retain(|(held, _)| held.key() != lane.key());
        self.held.push((lane, spin));
    }

    /// Gives each lane a turn. Returns whether any made progress, and the time.
    fn drive(&mut self, shared: &Shared) -> (bool, Time) {
        // Polling for one lane's bulk would hold up the others, whose endpoints wake us when they have work.
        let (mut any, alone, mut latest) = (false, self.held.len() == 1, None);
        for (lane, spin) in self.held.iter_mut().filter(|(lane, _)| lane.driver.current() == Driver::Worker) {
            let progress = lane.run(shared);
            let now = *latest.insert(shared.now());
            if progress {
                any = true;
                *spin = Spin::new(now);
                if alone && lane.carries_bulk(now) {
                    shared.placement.follow(&mut self.seat, lane.node());
                }
                shared.polling_caller.offer(shared, lane, now);
            } else if (shared.bulk_only || spin.is_over(now))
                && !spin.waits_for_device(now, || alone && lane.awaits_bulk())
            {
                lane.sleep(shared, Driver::Worker);
            }
        }
        self.held.retain(|(lane, _)| lane.driver.current() == Driver::Worker);
        (any, latest.unwrap_or_else(|| shared.now()))
    }
}

fn accept(shared: &Shared, key: Key, transport: Transport, listener: &Socket) {
    let rail = shared.rails.kind(transport).expect("a listener belongs to one of our rails");
    for _ in 0..64 {
        let socket = match listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, _)) => socket,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                // It would be ready again at once, so it is left for the next tidying to arm.
                log::warn!("cannot accept connections for now: {error}");
                return shared.tidy_soon();
            }
        };
        if let Err(error) =
            rail.accept(socket).and_then(|stream| Lane::start(shared, &shared.lanes, Arc::clone(rail), stream, None))
        {
            log::debug!("dropped a connection: {error}");
        }
    }
    shared.poller.listen_again(key, listener);
}
