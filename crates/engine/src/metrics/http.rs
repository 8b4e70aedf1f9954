//! Just enough HTTP for scrapers: one thread, one request for each connection, and no wait for any one of them.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::base::fork::{Origin, Unshared};
use crate::base::sync::spawn;
use crate::base::text::plain;

pub const OK: &str = "200 OK";
pub const NOT_FOUND: &str = "404 Not Found";
pub const UNAVAILABLE: &str = "503 Service Unavailable";

/// One more displaces the oldest, so stuck scrapers cannot keep a live one out.
const MOST_CONNECTIONS: usize = 16;
const MOST_REQUEST_BYTES: usize = 8 << 10;
const CONNECTION_LASTS: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub struct Response {
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: String,
}

impl Response {
    pub fn lines(status: &'static str, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let body = lines.into_iter().map(|line| format!("{}\n", plain(line.as_ref()))).collect();
        Self { status, content_type: "text/plain; charset=utf-8", body }
    }

    fn encode(&self, with_body: bool) -> Vec<u8> {
        let (Self { status, content_type, body }, len) = (self, self.body.len());
        let headers =
            format!("Content-Type: {content_type}\r\nContent-Length: {len}\r\nX-Content-Type-Options: nosniff");
        let body = if with_body { body.as_str() } else { "" };
        format!("HTTP/1.1 {status}\r\n{headers}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{body}").into_bytes()
    }
}

/// Dropping it frees the port.
pub struct Server {
    stop: Arc<Unshared<OwnedFd>>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl Server {
    /// `respond` is given a path without its query.
    pub fn start(listener: TcpListener, respond: impl Fn(&str) -> Response + Send + 'static) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (listener, stop) = (Unshared::new(listener), Arc::new(Unshared::new(eventfd(0, EventfdFlags::CLOEXEC)?)));
        let stopped = Arc::clone(&stop);
        let thread = spawn("polyrail-http", move || serve(&listener, &stopped, &respond))?;
        Ok(Self { stop, thread: Some(thread), origin: Origin::here() })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            return std::mem::forget(self.thread.take());
        }
        _ = rustix::io::write(&*self.stop, &1u64.to_ne_bytes());
        // A scrape may hold the last handle to a source that owns this server.
        _ = self.thread.take_if(|thread| thread.thread().id() != std::thread::current().id()).map(JoinHandle::join);
    }
}

fn serve(listener: &TcpListener, stop: &OwnedFd, respond: &dyn Fn(&str) -> Response) {
    // Oldest first.
    let mut connections: Vec<Connection> = Vec::new();
    loop {
        let mut watched = vec![PollFd::new(stop, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        watched.extend(connections.iter().map(|it| PollFd::new(&it.stream, it.interest())));
        let patience = connections.first().map(|oldest| oldest.ends_at.saturating_duration_since(Instant::now()));
        if poll(&mut watched, patience.and_then(|time| Timespec::try_from(time).ok()).as_ref()).is_err() {
            std::thread::sleep(PAUSE_AFTER_FAILURE);
        }
        if !watched[0].revents().is_empty() {
            return;
        }
        match listener.accept().and_then(|(stream, _)| Connection::new(stream)) {
            Ok(connection) => connections.push(connection),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // With no descriptor to spare, the listener stays readable.
            Err(_) => std::thread::sleep(PAUSE_AFTER_FAILURE),
        }
        connections.retain_mut(|connection| {
            let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
            Instant::now() < connection.ends_at && connection.advance(respond).is_err_and(would_block)
        });
        connections.drain(..connections.len().saturating_sub(MOST_CONNECTIONS));
    }
}

struct Connection {
    stream: Unshared<TcpStream>,
    ends_at: Instant,
    request: Vec<u8>,
    /// Empty until the request is whole.
    reply: Vec<u8>,
    sent: usize,
}

impl Connection {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let (stream, ends_at) = (Unshared::new(stream), Instant::now() + CONNECTION_LASTS);
        Ok(Self { stream, ends_at, request: Vec::new(), reply: Vec::new(), sent: 0 })
    }

    fn interest(&self) -> PollFlags {
        if self.reply.is_empty() { PollFlags::IN } else { PollFlags::OUT }
    }

    /// Goes on until the reply has been sent, or the socket would block.
    fn advance(&mut self, respond: &dyn Fn(&str) -> Response) -> io::Result<()> {
        while self.reply.is_empty() {
            let mut more = [0; 2048];
            match (&*self.stream).read(&mut more)? {
                0 => return Ok(()),
                count => self.request.extend(&more[..count]),
            }
            self.reply = reply_to(&self.request, respond).unwrap_or_default();
        }
        while self.sent < self.reply.len() {
            self.sent += (&*self.stream).write(&self.reply[self.sent..])?;
        }
        Ok(())
    }
}

/// `None` if more of the request is to come.
fn reply_to(bytes: &[u8], respond: &dyn Fn(&str) -> Response) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let response = match request.parse(bytes) {
        Err(error) => Response::lines("400 Bad Request", [error.to_string()]),
        Ok(parsed) if parsed.is_partial() && bytes.len() < MOST_REQUEST_BYTES => return None,
        Ok(parsed) if parsed.is_partial() => Response::lines("431 Request Header Fields Too Large", ["too long"]),
        Ok(_) if !matches!(request.method, Some("GET" | "HEAD")) => {
            Response::lines("405 Method Not Allowed", ["use GET"])
        }
        Ok(_) => respond(request.path.and_then(|target| target.split('?').next()).unwrap_or_default()),
    };
    Some(response.encode(request.method != Some("HEAD")))
}
