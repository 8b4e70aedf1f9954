//! An engine whose notifications are all ours, and the services that answer them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use polyrail::internal::{lock, sleep_until};
use polyrail::{Engine, ErrorKind, Region, Rights, Settings};
use serde::Serialize;

use crate::base::error::{Error, Result};
use crate::base::ids::encode;
use crate::base::threads::spawn;
use crate::plan::chain::Reach;
use crate::wire::{Message, Refusal, Request, decode};

/// The label of a region that shows what an engine is, and which version of these messages it speaks.
pub const LABEL: &str = "polyrail weights 1";
/// The longest that a service holds back an answer while it waits for something better.
pub const LONGEST_HOLD: Duration = Duration::from_millis(500);
const MOST_CALLS: usize = 4096;
const REPLY_LIFETIME: Duration = Duration::from_secs(120);
const IDLE_TICK: Duration = Duration::from_secs(1);

/// `None` if the request is for another service.
pub type Answer = Option<Result<Vec<u8>>>;

pub fn answer(reply: Result<impl Serialize>) -> Answer {
    Some(reply.map(|reply| encode(&reply)))
}

pub trait Service: Send + Sync {
    /// Each call has a thread of its own, so this may block.
    fn answer(&self, request: &Request) -> Answer;

    /// Takes a message that needs no answer. It must not block.
    fn hear(&self, _message: &Message) {}

    /// Does what is due, and says when to be called again if no message comes first. It must not block.
    fn tick(&self) -> Option<Duration> {
        None
    }
}

pub struct Node {
    pub engine: Engine,
    /// How long anything may go without progress.
    pub timeout: Duration,
    pub reach: Reach,
    services: Mutex<Vec<Weak<dyn Service>>>,
    replies: Mutex<HashMap<u64, (Region, Instant)>>,
    calls: AtomicUsize,
    _label: Region,
}

/// Closes the node when it is dropped, which ends every thread that still has it.
pub struct Running(pub Arc<Node>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.engine.close();
    }
}

/// The address for an engine that reads from `sources`: loopback if they are all there, and otherwise every interface.
pub fn address_for(sources: &[String]) -> Result<Option<&'static str>> {
    let mut addresses = Vec::new();
    for source in sources {
        addresses.extend(polyrail::resolve(source)?);
    }
    let is_local = !addresses.is_empty() && addresses.iter().all(|address| address.ip().is_loopback());
    Ok(is_local.then(|| if addresses.iter().any(SocketAddr::is_ipv4) { "127.0.0.1" } else { "::1" }))
}

pub fn reply_label(ticket: u64) -> String {
    format!("reply {ticket:x}")
}

impl Node {
    /// Nobody is answered until [`Node::serve`].
    pub fn start(settings: Settings, listen: Option<&str>, accepts: bool) -> Result<Running> {
        let reach = match (accepts, settings.has_token() || settings.no_token) {
            (false, _) => Reach::Nobody,
            (true, false) => Reach::OwnHost,
            (true, true) => Reach::Anyone,
        };
        let timeout = settings.timeout;
        let mut builder = Engine::builder().settings(settings).bulk_only();
        if let Some(address) = listen {
            builder = builder.listen(address);
        }
        let engine = if accepts { builder } else { builder.dial_only() }.start()?;
        let label = engine.register(vec![0], Rights::Read)?;
        label.set_label(LABEL)?;
        let (services, replies, calls) = Default::default();
        Ok(Running(Arc::new(Node { engine, timeout, reach, services, replies, calls, _label: label })))
    }

    pub fn serve(self: &Arc<Self>) -> Result<()> {
        let node = Arc::clone(self);
        spawn("polyrail-node", move || node.run()).map(drop)
    }

    /// The service is used for as long as someone else keeps it.
    pub fn add<S: Service + 'static>(&self, service: &Arc<S>) {
        let mut services = lock(&self.services);
        services.retain(|service| service.strong_count() > 0);
        services.push(Arc::downgrade(service) as Weak<dyn Service>);
    }

    fn services(&self) -> Vec<Arc<dyn Service>> {
        lock(&self.services).iter().filter_map(Weak::upgrade).collect()
    }

    fn run(self: Arc<Self>) {
        let mut next_sweep = Instant::now();
        loop {
            let pause = self.services().iter().filter_map(|service| service.tick()).fold(IDLE_TICK, Duration::min);
            // Unlike `wait_notification`, this does not spin, which a relay's few cores could not spare.
            let mut next = pin!(self.engine.notification());
            let notification = sleep_until(Some(Instant::now() + pause), |waker| {
                match next.as_mut().poll(&mut Context::from_waker(waker)) {
                    Poll::Ready(notification) => Some(notification),
                    Poll::Pending => None,
                }
            });
            match notification.transpose().map(|it| it.map(|notification| decode(&notification.message))) {
                Err(_closed) => return,
                Ok(Some(Ok(message))) => self.take(message),
                Ok(Some(Err(error))) => log::debug!("{error}"),
                Ok(None) => {}
            }
            if Instant::now() >= next_sweep {
                next_sweep = Instant::now() + IDLE_TICK;
                lock(&self.replies).retain(|_, (_, posted)| posted.elapsed() < REPLY_LIFETIME);
            }
        }
    }

    fn take(self: &Arc<Self>, message: Message) {
        match message {
            Message::Call { ticket, request } => {
                let node = Arc::clone(self);
                let started = match self.calls.fetch_add(1, Ordering::Relaxed) {
                    ..MOST_CALLS => spawn("polyrail-call", move || node.post(ticket, node.answer(&request))),
                    _ => Err(Error::new(ErrorKind::Limit, format!("it is already answering {MOST_CALLS} requests"))),
                };
                if let Err(error) = started {
                    self.post(ticket, Err(error));
                }
            }
            Message::Taken { ticket } => {
                let reply = lock(&self.replies).remove(&ticket);
                drop(reply);
            }
            message => self.services().iter().for_each(|service| service.hear(&message)),
        }
    }

    fn answer(&self, request: &Request) -> Result<Vec<u8>> {
        self.services().into_iter().find_map(|service| service.answer(request)).unwrap_or_else(|| {
            Err(match request {
                Request::Open { .. } => Error::new(ErrorKind::Stale, "it does not have these chunks"),
                _ => Error::invalid("the peer is not running `polyrail serve`"),
            })
        })
    }

    fn post(&self, ticket: u64, reply: Result<Vec<u8>>) {
        self.calls.fetch_sub(1, Ordering::Relaxed);
        // This fails only once the engine has closed, which the caller sees too.
        if let Ok(region) = self.engine.register(encode(&reply.map_err(Refusal::from)), Rights::Read) {
            // Locked first, or the caller could say that it has taken the reply before that is listed.
            let mut replies = lock(&self.replies);
            _ = region.set_label(&reply_label(ticket));
            replies.insert(ticket, (region, Instant::now()));
        }
    }
}
