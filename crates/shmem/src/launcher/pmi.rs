//! PMI-1: lines of `name=value` on an inherited socket. `oshrun`, MPICH's Hydra and Slurm serve it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags};

use polyrail::internal::lock;

use super::{Launcher, variable};

/// Some servers read lines of only 1,024 bytes, whatever length of value they advertise.
const LONGEST_VALUE: usize = 640;
/// No answer to any request of ours comes near this.
const LONGEST_LINE: usize = 16 << 10;
/// The name of the table that `oshrun` serves. Only it lets a PE join again after finalizing.
const OSHRUN: &str = "polyrail";
/// Ends the last part of a value.
const END: char = '.';

pub struct Pmi {
    /// A copy of the inherited descriptor, which an MPI library in this process closes when it finalizes.
    socket: OwnedFd,
    /// Held from a request to its answer.
    asking: Mutex<()>,
    position: (usize, usize),
    table: String,
    longest_key: usize,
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
        // SAFETY: it is not negative, and one that is not open only makes the calls below fail.
        let inherited = unsafe { BorrowedFd::borrow_raw(number::<u32>("PMI_FD")?.min(i32::MAX as u32) as i32) };
        let connected = inherited.try_clone_to_owned().and_then(|socket| Self::over(socket, position));
        let pmi =
            connected.map_err(|error| io::Error::other(format!("PMI_FD does not lead to a launcher: {error}")))?;
        rustix::io::fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
        Ok(pmi)
    }

    fn over(socket: OwnedFd, position: (usize, usize)) -> io::Result<Self> {
        let (asking, table) = (Mutex::new(()), String::new());
        let mut pmi = Self { socket, asking, position, table, longest_key: 0, longest_value: 0 };
        pmi.init()?;
        let maxes = pmi.ask("get_maxes", "maxes")?;
        // Each limit counts a C string's last byte.
        let limit = |name| field(&maxes, name).and_then(|text| text.parse().ok()).unwrap_or(64usize).max(2) - 1;
        (pmi.longest_key, pmi.longest_value) = (limit("keylen_max"), limit("vallen_max").min(LONGEST_VALUE));
        pmi.table = field(&pmi.ask("get_my_kvsname", "my_kvsname")?, "kvsname").unwrap_or_default().to_owned();
        Ok(pmi)
    }

    fn init(&self) -> io::Result<()> {
        match field(&self.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?, "pmi_version") {
            None | Some("1") => Ok(()),
            Some(other) => Err(io::Error::other(format!("the launcher speaks version {other:?} of PMI, not 1"))),
        }
    }

    /// The fields that name one part of a PE's value. A server might cut a long key short, and mix two parts up.
    fn address(&self, key: &str, pe: usize, part: usize) -> io::Result<String> {
        let (key, most) = (format!("{key}-{pe}-{part}"), self.longest_key);
        if key.len() > most {
            return Err(io::Error::other(format!("the launcher allows keys of only {most} bytes")));
        }
        Ok(format!("kvsname={} key={key}", self.table))
    }

    fn send(&self, request: &str) -> io::Result<()> {
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            rest = &rest[retry_on_intr(|| rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL))?..];
        }
        Ok(())
    }

    /// Returns the answer, which must be of the `expected` kind.
    fn ask(&self, request: &str, expected: &str) -> io::Result<String> {
        let _alone = lock(&self.asking);
        self.send(request)?;
        let (mut line, mut bytes) = (Vec::new(), [0; 1024]);
        while line.last() != Some(&b'\n') && line.len() < LONGEST_LINE {
            self.has(PollFlags::IN, None);
            match retry_on_intr(|| rustix::net::recv(&self.socket, &mut bytes, RecvFlags::empty()))? {
                (0, _) => return Err(io::Error::other("the launcher has gone")),
                (len, _) => line.extend(&bytes[..len]),
            }
        }
        let line = String::from_utf8_lossy(&line).trim_end().to_owned();
        match field(&line, "rc") {
            None | Some("0") if field(&line, "cmd") == Some(expected) && line.len() < LONGEST_LINE => Ok(line),
            _ => Err(io::Error::other(format!("the launcher answered {:?}", format!("{line:.200}")))),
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
            let (address, value) = (self.address(key, self.position.0, part)?, String::from_utf8_lossy(bytes));
            self.ask(&format!("put {address} value={value}"), "put_result")?;
        }
        self.ask("barrier_in", "barrier_out").map(drop)
    }

    fn look_up(&self, key: &str, pe: usize) -> io::Result<Vec<u8>> {
        let unreadable = || io::Error::other(format!("the launcher has spoilt what PE {pe} published"));
        let (mut text, mut part) = (String::new(), 0);
        while !text.ends_with(END) {
            let answer = self.ask(&format!("get {}", self.address(key, pe, part)?), "get_result")?;
            text += field(&answer, "value").filter(|value| !value.is_empty()).ok_or_else(unreadable)?;
            part += 1;
        }
        let byte = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        text.as_bytes().chunks_exact(2).map(byte).collect::<Option<_>>().ok_or_else(unreadable)
    }

    fn join(&self) -> io::Result<()> {
        if self.table == OSHRUN { self.init() } else { Ok(()) }
    }

    fn leave(&self) {
        if self.table == OSHRUN {
            self.finalize();
        }
    }

    fn finalize(&self) {
        _ = self.ask("finalize", "finalize_ack");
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

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Publishes a value and looks it up, at a server that gives this answer in place of its own of that kind.
    fn round_trip(kind: &'static str, instead: String) -> io::Result<Vec<u8>> {
        let (ours, theirs) = UnixStream::pair()?;
        std::thread::spawn(move || {
            let mut values = HashMap::new();
            for line in BufReader::new(&theirs).lines().map_while(Result::ok) {
                let text = |name| field(&line, name).unwrap_or_default().to_owned();
                let answer = match &*text("cmd") {
                    command if command == kind => instead.clone(),
                    "init" => "cmd=response_to_init".to_owned(),
                    "get_maxes" => "cmd=maxes kvsname_max=16 keylen_max=16 vallen_max=4".to_owned(),
                    "get_my_kvsname" => "kvsname=table  later=field cmd=my_kvsname".to_owned(),
                    "put" if text("value").len() > 3 => "cmd=put_result rc=-1 msg=too_long".to_owned(),
                    "put" => values.insert(text("key"), text("value")).map_or("cmd=put_result", |_| "").to_owned(),
                    "get" => format!("cmd=get_result rc=0 msg=success value={}", values[&text("key")]),
                    _ => "cmd=barrier_out".to_owned(),
                };
                _ = writeln!(&theirs, "{answer}");
            }
        });
        let pmi = Pmi::over(ours.into(), (0, 1))?;
        pmi.publish("key", b"a value = \n\0")?;
        pmi.look_up("key", 0)
    }

    #[test]
    fn values_are_split_to_suit_the_server() {
        assert_eq!(round_trip("", String::new()).unwrap(), b"a value = \n\0");
    }

    #[test]
    fn a_server_that_refuses_or_makes_no_sense_is_an_error() {
        for (kind, answer, cause) in [
            ("init", "cmd=response_to_init pmi_version=2 pmi_subversion=0", "version \"2\""),
            ("init", &"x".repeat(2 * LONGEST_LINE), "answered \"xxx"),
            ("get_maxes", "cmd=maxes keylen_max=7 vallen_max=4", "keys of only 6 bytes"),
            ("put", "cmd=put_result rc=-1 msg=full", "msg=full"),
            ("barrier_in", "cmd=finalize_ack", "finalize_ack"),
            ("get", "cmd=get_result rc=0 value=", "spoilt"),
            ("get", "cmd=get_result value=zz.", "spoilt"),
        ] {
            let error = round_trip(kind, answer.to_owned()).unwrap_err().to_string();
            assert!(error.contains(cause) && error.len() < 300, "{kind}: {error}");
        }
    }
}
