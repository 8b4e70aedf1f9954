//! PMI-1: lines of `name=value` on an inherited socket. `oshrun`, MPICH's Hydra and Slurm serve it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};

use super::{Launcher, variable};
use crate::lock;

/// Some servers read lines of only 1,024 bytes, whatever length of value they advertise.
const LONGEST_VALUE: usize = 640;
/// The name of the table that `oshrun` serves. Only it lets a PE join again after finalizing.
const OSHRUN: &str = "polyrail";
const INIT: &str = "init pmi_version=1 pmi_subversion=1";
/// Ends the last part of a value.
const END: char = '.';

pub struct Pmi {
    socket: BorrowedFd<'static>,
    /// Held from a request to its answer.
    asking: Mutex<()>,
    position: (usize, usize),
    table: String,
    longest_value: usize,
}

fn number<T: std::str::FromStr>(name: &str) -> io::Result<T> {
    let text = variable(name).unwrap_or_default();
    text.parse().map_err(|_| io::Error::other(format!("{name}: {text:?} is not a number")))
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

impl Pmi {
    pub fn connect() -> io::Result<Self> {
        let position @ (me, pes) = (number("PMI_RANK")?, number("PMI_SIZE")?);
        if me >= pes {
            return Err(io::Error::other(format!("PMI_RANK is {me}, but PMI_SIZE is {pes}")));
        }
        // SAFETY: it is not negative, and the launcher leaves it open for the life of the process.
        let socket = unsafe { BorrowedFd::borrow_raw(number::<u32>("PMI_FD")?.min(i32::MAX as u32) as i32) };
        let mut pmi = Self { socket, asking: Mutex::new(()), position, table: String::new(), longest_value: 0 };
        pmi.ask(INIT).map_err(|error| io::Error::other(format!("PMI_FD does not lead to a launcher: {error}")))?;
        rustix::io::fcntl_setfd(socket, FdFlags::CLOEXEC)?;
        let advertised = field(&pmi.ask("get_maxes")?, "vallen_max").and_then(|text| text.parse().ok());
        pmi.longest_value = advertised.unwrap_or(64usize).clamp(16, LONGEST_VALUE) - 1;
        pmi.table = field(&pmi.ask("get_my_kvsname")?, "kvsname").unwrap_or_default().to_owned();
        Ok(pmi)
    }

    fn send(&self, request: &str) -> io::Result<()> {
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            rest = &rest[retry_on_intr(|| rustix::net::send(self.socket, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    fn ask(&self, request: &str) -> io::Result<String> {
        let _alone = lock(&self.asking);
        self.send(request)?;
        let (mut line, mut bytes) = (Vec::new(), [0; 1024]);
        while line.last() != Some(&b'\n') {
            self.has(PollFlags::IN, None);
            match retry_on_intr(|| rustix::net::recv(self.socket, &mut bytes, RecvFlags::empty()))? {
                (0, _) => return Err(io::Error::other("the launcher has gone")),
                (len, _) => line.extend(&bytes[..len]),
            }
        }
        let line = String::from_utf8_lossy(&line).trim_end().to_owned();
        match field(&line, "rc") {
            None | Some("0") => Ok(line),
            Some(_) => Err(io::Error::other(format!("the launcher answered {line:?}"))),
        }
    }

    fn has(&self, event: PollFlags, seconds: Option<i64>) -> bool {
        let (mut watched, timeout) =
            ([PollFd::new(&self.socket, event)], seconds.map(|tv_sec| Timespec { tv_sec, tv_nsec: 0 }));
        retry_on_intr(|| poll(&mut watched, timeout.as_ref())).is_ok() && watched[0].revents().intersects(event)
    }
}

impl Launcher for Pmi {
    fn name(&self) -> &'static str {
        "PMI-1"
    }

    fn position(&self) -> (usize, usize) {
        self.position
    }

    fn publish(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let text: String = value.iter().map(|byte| format!("{byte:02x}")).chain([END.to_string()]).collect();
        for (part, bytes) in text.as_bytes().chunks(self.longest_value).enumerate() {
            let (table, me, value) = (&self.table, self.position.0, String::from_utf8_lossy(bytes));
            self.ask(&format!("put kvsname={table} key={key}-{me}-{part} value={value}"))?;
        }
        self.ask("barrier_in").map(drop)
    }

    fn look_up(&self, key: &str, pe: usize) -> io::Result<Vec<u8>> {
        let unreadable = || io::Error::other(format!("the launcher has spoilt what PE {pe} published"));
        let (mut text, mut part) = (String::new(), 0);
        while !text.ends_with(END) {
            let answer = self.ask(&format!("get kvsname={} key={key}-{pe}-{part}", self.table))?;
            text += field(&answer, "value").ok_or_else(unreadable)?;
            part += 1;
        }
        let byte = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        text.as_bytes().chunks_exact(2).map(byte).collect::<Option<_>>().ok_or_else(unreadable)
    }

    fn join(&self) -> io::Result<()> {
        if self.table == OSHRUN { self.ask(INIT).map(drop) } else { Ok(()) }
    }

    fn leave(&self) {
        if self.table == OSHRUN {
            self.finalize();
        }
    }

    fn finalize(&self) {
        _ = self.ask("finalize");
    }

    fn abort(&self, status: i32) {
        // Exiting before the launcher has read this could give the job another status.
        if self.send(&format!("abort exitcode={status}")).is_ok() {
            self.has(PollFlags::IN, Some(2));
        }
    }

    fn is_gone(&self) -> bool {
        // Others close the socket when an MPI library in this process finalizes.
        self.table == OSHRUN && self.has(PollFlags::RDHUP, Some(0))
    }
}
