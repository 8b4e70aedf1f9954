//! The server's thread: it carries messages between sockets and the directory, and decides nothing.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};
use polyrail::internal::lock;
use socket2::{SockRef, TcpKeepalive};

use super::connection::Connection;
use super::gate::{self, Gate};
use super::shared::Shared;
use super::state_writer::{News, Order};
use crate::directory::{Action, Config, Conn, Directory};
use crate::net::frame::{self, MAX_FRAME_TO_MASTER};
use crate::net::handshake::{MAX_HANDSHAKE, Opening, Role, Verdict};
use crate::wire::{FromMaster, ToMaster};
use crate::{Error, Result};

pub const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

const TICK: Duration = Duration::from_millis(50);
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
const MOST_HANDSHAKES: usize = 4096;

struct Term {
    directory: Directory,
    epoch: u64,
    cluster: u64,
    until: Option<Instant>,
}

pub struct EventLoop {
    shared: Arc<Shared>,
    poll: Poll,
    listener: TcpListener,
    config: Config,
    gate: Gate,
    news: Receiver<News>,
    orders: Sender<Order>,

    origin: Instant,
    term: Option<Term>,
    leader: Option<String>,
    connections: HashMap<Conn, Connection, foldhash::fast::FixedState>,
    last_conn: Conn,
    /// Recent connections, oldest first, which may not have finished their handshakes.
    newcomers: VecDeque<Conn>,
    /// Each gets one read in its turn, so that a long report holds up nobody.
    readable: VecDeque<Conn>,
    unflushed: Vec<Conn>,
    complained_at: Option<Instant>,
}

impl EventLoop {
    pub fn new(
        shared: Arc<Shared>,
        poll: Poll,
        listener: TcpListener,
        config: Config,
        gate: Gate,
        news: Receiver<News>,
        orders: Sender<Order>,
    ) -> Self {
        Self {
            shared,
            poll,
            listener,
            config,
            gate,
            news,
            orders,
            origin: Instant::now(),
            term: None,
            leader: None,
            connections: HashMap::default(),
            last_conn: LISTENER.0 as Conn,
            newcomers: VecDeque::new(),
            readable: VecDeque::new(),
            unflushed: Vec::new(),
            complained_at: None,
        }
    }

    pub fn run(mut self) -> Result<()> {
        let failed = |error| Error::system("wait for connections", error);
        self.poll.registry().register(&mut self.listener, LISTENER, Interest::READABLE).map_err(failed)?;
        let (mut events, mut tick_at) = (Events::with_capacity(1024), Instant::now());
        while !self.shared.stopping.load(SeqCst) {
            let has_work = self.term.as_ref().is_some_and(|term| term.directory.has_work());
            let wait = if self.readable.is_empty() && !has_work { TICK } else { Duration::ZERO };
            match self.poll.poll(&mut events, Some(wait)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(failed(error)),
                _ => self.take_news(),
            }
            for event in &events {
                let conn = event.token().0 as Conn;
                if event.token() == LISTENER {
                    self.accept();
                } else if event.token() == WAKER {
                    self.answer_scrape();
                } else if let Some(connection) = self.connections.get_mut(&conn) {
                    connection.ending |= event.is_read_closed() || event.is_error();
                    if (event.is_readable() || connection.ending) && !connection.is_queued {
                        connection.is_queued = true;
                        self.readable.push_back(conn);
                    }
                    self.unflushed.extend(event.is_writable().then_some(conn));
                }
            }
            for _ in 0..self.readable.len() {
                let Some(conn) = self.readable.pop_front() else { break };
                match self.read(conn) {
                    Ok(true) => self.readable.push_back(conn),
                    Ok(false) => _ = self.connections.get_mut(&conn).map(|connection| connection.is_queued = false),
                    Err(error) => self.lose(conn, &error),
                }
                // Between reads, so that many long requests do not add up to silence.
                self.tick_if_due(&mut tick_at);
                self.flush();
            }
            if has_work {
                self.direct(Directory::work);
            }
            self.tick_if_due(&mut tick_at);
            self.flush();
        }
        Ok(())
    }

    fn take_news(&mut self) {
        while let Ok(news) = self.news.try_recv() {
            match news {
                News::Elected { durable, blank, until } => {
                    self.step_down("a new one begins");
                    let (epoch, cluster) = (durable.epoch, durable.cluster);
                    log::info!("leading in epoch {epoch}, with {} members", durable.members.len());
                    let directory = Directory::new(self.config.clone(), durable, blank, self.origin.elapsed());
                    self.term = Some(Term { directory, epoch, cluster, until });
                    self.leader = None;
                    self.shared.leads.store(true, SeqCst);
                }
                News::Renewed(until) => self.term.iter_mut().for_each(|term| term.until = Some(until)),
                News::Saved(revision) => self.direct(|directory, now| directory.persisted(now, revision)),
                News::NotSaved(why) => self.direct(|directory, now| directory.not_persisted(now, why)),
                News::Standby(leader) => {
                    self.step_down("etcd no longer confirms its lease");
                    self.leader = leader;
                }
            }
        }
    }

    fn answer_scrape(&self) {
        if let Some(scrape) = lock(&self.shared.scrape).take() {
            _ = scrape.send(self.term.as_ref().map(|term| term.directory.status()));
        }
    }

    fn step_down(&mut self, why: &str) {
        if let Some(term) = self.term.take() {
            log::warn!("no longer leading: epoch {} is over, since {why}", term.epoch);
            self.shared.leads.store(false, SeqCst);
            self.connections.retain(|_, connection| connection.greeted.is_some());
            _ = self.orders.send(Order::Resign(term.epoch));
        }
    }

    /// Gives the directory an event, if this master still leads, and does what it then asks.
    fn direct(&mut self, event: impl FnOnce(&mut Directory, Duration)) {
        let now = Instant::now();
        let Some(term) = self.term.as_mut().filter(|term| term.until.is_none_or(|until| now < until)) else {
            return self.step_down("its lease ran out before it was renewed");
        };
        event(&mut term.directory, now - self.origin);
        while let Some(action) = term.directory.poll() {
            match action {
                Action::Send(conn, message) => {
                    self.connections.get_mut(&conn).into_iter().for_each(|connection| connection.queue(&message));
                    self.unflushed.push(conn);
                }
                Action::Close(conn) => _ = self.connections.remove(&conn).map(|mut connection| connection.flush()),
                Action::Persist(revision, durable) => _ = self.orders.send(Order::Save(revision, durable)),
            }
        }
    }

    fn tick_if_due(&mut self, tick_at: &mut Instant) {
        let now = Instant::now();
        if now < *tick_at {
            return;
        }
        *tick_at = now + TICK;
        self.direct(Directory::tick);
        while let Some(conn) = self.newcomers.front() {
            match self.connections.get(conn).and_then(|connection| connection.greeted.as_ref()) {
                Some((_, at)) if at.elapsed() < HANDSHAKE_TIME => break,
                Some(_) => _ = self.connections.remove(conn),
                None => {}
            }
            self.newcomers.pop_front();
        }
        // Takes up whatever had to be left waiting, for which no new event comes.
        self.accept();
    }

    fn accept(&mut self) {
        loop {
            let (stream, from) = match self.listener.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => return self.complain(format_args!("cannot accept connections for now: {error}")),
            };
            if !gate::has_descriptors_for_holder(&stream) {
                self.count_refusal(from, gate::OUT_OF_DESCRIPTORS);
                continue;
            }
            if self.newcomers.len() >= MOST_HANDSHAKES
                && let Some(oldest) = self.newcomers.pop_front()
                && self.connections.get(&oldest).is_some_and(|connection| connection.greeted.is_some())
            {
                self.connections.remove(&oldest);
            }
            if let Err(error) = self.greet(Connection::new(stream, from)) {
                log::debug!("dropped a connection from {from}: {error}");
            }
        }
    }

    fn greet(&mut self, mut connection: Connection) -> io::Result<()> {
        self.last_conn += 1;
        connection.stream.set_nodelay(true)?;
        // An idle client whose machine has gone would otherwise be remembered for good.
        SockRef::from(&connection.stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
        let (token, both) = (Token(self.last_conn as usize), Interest::READABLE | Interest::WRITABLE);
        self.poll.registry().register(&mut connection.stream, token, both)?;
        let greeting = Opening::new().map_err(io::Error::other)?;
        connection.queue(&greeting);
        connection.flush()?;
        connection.greeted = Some((greeting, Instant::now()));
        self.connections.insert(self.last_conn, connection);
        self.newcomers.push_back(self.last_conn);
        Ok(())
    }

    /// Reads once and acts on what came. Returns whether to read again.
    fn read(&mut self, conn: Conn) -> io::Result<bool> {
        let Some(connection) = self.connections.get_mut(&conn) else { return Ok(false) };
        let more = match connection.incoming.fill(&connection.stream) {
            Ok(more) => more || connection.ending,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            Err(error) => return Err(error),
        };
        while let Some(connection) = self.connections.get_mut(&conn) {
            let limit = if connection.greeted.is_some() { MAX_HANDSHAKE } else { MAX_FRAME_TO_MASTER };
            let Some(body) = connection.incoming.take(limit)? else { break };
            if connection.greeted.is_some() {
                let hello = frame::decode(body)?;
                self.judge(conn, &hello)?;
            } else {
                let message = frame::decode(body)?;
                if matches!(message, ToMaster::Open { .. }) && !gate::has_descriptors_for_client(&connection.stream) {
                    connection.queue(&FromMaster::Refused(gate::OUT_OF_DESCRIPTORS.into()));
                    connection.flush()?;
                    let from = connection.from;
                    self.count_refusal(from, gate::OUT_OF_DESCRIPTORS);
                    return Err(io::Error::other(gate::OUT_OF_DESCRIPTORS));
                }
                self.direct(|directory, now| directory.receive(now, conn, message));
            }
        }
        if self.connections.get_mut(&conn).is_some_and(Connection::answer_slow_sender) {
            self.unflushed.push(conn);
        }
        Ok(more)
    }

    fn judge(&mut self, conn: Conn, hello: &Opening) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&conn) else { return Ok(()) };
        let Some((greeting, _)) = connection.greeted.take().filter(|_| hello.is_ours()) else {
            return Err(frame::malformed("something that is not a message of the store"));
        };
        let role = match &self.term {
            None => Role::Standby(self.leader.clone()),
            Some(_) if self.config.is_elected => Role::Elected,
            Some(term) => Role::Alone((term.epoch, term.cluster)),
        };
        let verdict = self.gate.judge(&connection.stream, &greeting, hello, role);
        connection.queue(&verdict);
        let (from, flushed) = (connection.from, connection.flush());
        if matches!(verdict, Verdict::Refused(_)) || self.term.is_none() {
            self.connections.remove(&conn);
        }
        if let Verdict::Refused(why) = verdict {
            self.count_refusal(from, &why);
        }
        flushed
    }

    fn count_refusal(&mut self, from: SocketAddr, why: &str) {
        self.complain(format_args!("refused a connection from {from}: {why}"));
        self.direct(|directory, _| directory.count_refusal());
    }

    fn flush(&mut self) {
        while let Some(conn) = self.unflushed.pop() {
            if let Some(Err(error)) = self.connections.get_mut(&conn).map(Connection::flush) {
                self.lose(conn, &error);
            }
        }
    }

    fn lose(&mut self, conn: Conn, error: &io::Error) {
        if let Some(connection) = self.connections.remove(&conn) {
            log::debug!("the connection from {} has ended: {error}", connection.from);
            self.direct(|directory, now| directory.closed(now, conn));
        }
    }

    /// At most once a second, since whoever is refused tries again.
    fn complain(&mut self, what: std::fmt::Arguments) {
        if self.complained_at.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            self.complained_at = Some(Instant::now());
            log::warn!("{what}");
        }
    }
}
