//! The launcher's side of PMI-1: a table of keys, and a barrier.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

const LONGEST_LINE: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PeState {
    Started,
    Joined,
    Finalized,
}

struct Client {
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    state: PeState,
    in_barrier: bool,
}

pub struct Server {
    clients: Vec<Client>,
    values: HashMap<String, String>,
    in_barrier: usize,
}

impl Server {
    pub fn new(sockets: Vec<UnixStream>) -> Self {
        let client =
            |socket| Client { socket: Some(socket), unread: Vec::new(), state: PeState::Started, in_barrier: false };
        Self { clients: sockets.into_iter().map(client).collect(), values: HashMap::new(), in_barrier: 0 }
    }

    pub fn sockets(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        self.clients.iter().enumerate().filter_map(|(pe, client)| Some((pe, client.socket.as_ref()?.as_fd())))
    }

    pub fn state(&self, pe: usize) -> PeState {
        self.clients[pe].state
    }

    pub fn is_waiting_for(&self, pe: usize) -> bool {
        self.in_barrier > 0 && !self.clients[pe].in_barrier
    }

    /// Answers what a PE has sent. Returns the status with which it asks to end the job, if it does.
    pub fn serve(&mut self, pe: usize) -> Option<i32> {
        let (client, mut bytes) = (&mut self.clients[pe], [0; LONGEST_LINE]);
        match rustix::net::recv(client.socket.as_ref()?, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((len @ 1.., _)) if client.unread.len() < LONGEST_LINE => client.unread.extend(&bytes[..len]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => client.socket = None,
        }
        let whole = client.unread.iter().rposition(|byte| *byte == b'\n')?;
        let lines: Vec<_> = client.unread.drain(..=whole).collect();
        String::from_utf8_lossy(&lines).lines().find_map(|line| self.obey(pe, line))
    }

    fn obey(&mut self, pe: usize, line: &str) -> Option<i32> {
        let field = |name: &str| line.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('=')).unwrap_or("");
        match field("cmd") {
            "init" => {
                self.clients[pe].state = PeState::Joined;
                self.answer(pe, "response_to_init pmi_version=1 pmi_subversion=1 rc=0");
            }
            "get_maxes" => self.answer(pe, "maxes kvsname_max=256 keylen_max=64 vallen_max=4096"),
            "get_my_kvsname" => self.answer(pe, "my_kvsname kvsname=polyrail"),
            "get_appnum" => self.answer(pe, "appnum appnum=0"),
            "get_universe_size" => self.answer(pe, &format!("universe_size size={}", self.clients.len())),
            "put" => {
                self.values.insert(field("key").to_owned(), field("value").to_owned());
                self.answer(pe, "put_result rc=0");
            }
            "get" => match self.values.get(field("key")) {
                Some(value) => self.answer(pe, &format!("get_result rc=0 value={value}")),
                None => self.answer(pe, "get_result rc=-1 msg=key_not_found"),
            },
            "barrier_in" => self.enter_barrier(pe),
            "finalize" => {
                self.clients[pe].state = PeState::Finalized;
                self.answer(pe, "finalize_ack");
            }
            "abort" => {
                self.answer(pe, "abort_ack");
                return Some(field("exitcode").parse().unwrap_or(1));
            }
            _ => self.answer(pe, "unsupported rc=-1"),
        }
        None
    }

    fn enter_barrier(&mut self, pe: usize) {
        self.in_barrier += usize::from(!std::mem::replace(&mut self.clients[pe].in_barrier, true));
        if self.in_barrier == self.clients.len() {
            self.in_barrier = 0;
            for pe in 0..self.clients.len() {
                self.clients[pe].in_barrier = false;
                self.answer(pe, "barrier_out");
            }
        }
    }

    /// A PE that waits for its answer has room for it, and one that has died is reaped soon.
    fn answer(&self, pe: usize, text: &str) {
        if let Some(socket) = &self.clients[pe].socket {
            _ = rustix::net::send(
                socket,
                format!("cmd={text}\n").as_bytes(),
                SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
            );
        }
    }
}
