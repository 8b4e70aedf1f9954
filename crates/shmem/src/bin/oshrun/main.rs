//! Starts an OpenSHMEM job on this machine, and ends all of it when any PE fails.

mod children;
mod cores;
mod options;
mod server;

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::children::{Child, Signals};
use crate::options::{Options, Request, USAGE};
use crate::server::{PeState, Server};

/// How long PEs have to obey `SIGTERM`.
const GRACE: Duration = Duration::from_secs(2);

fn main() -> ExitCode {
    let status = match options::parse(std::env::args_os().skip(1)) {
        Ok(Request::Print(text)) => {
            println!("{text}");
            0
        }
        Ok(Request::Run(options)) => run(&options).unwrap_or_else(|error| {
            eprintln!("oshrun: {error}");
            children::kill_all();
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        }),
        Err(why) => {
            eprintln!("oshrun: {why}\n\n{USAGE}");
            2
        }
    };
    ExitCode::from(status as u8)
}

/// Watches the PEs, answers their requests, and decides the status of the job.
struct Supervisor {
    /// By PE, until each has ended.
    children: Vec<Option<Child>>,
    server: Server,
    status: Option<i32>,
    /// When whatever is left will be killed.
    deadline: Option<Instant>,
}

fn run(options: &Options) -> io::Result<i32> {
    // We hold a socket for each PE, and each PE holds lanes to the others.
    polyrail::internal::raise_descriptor_limit();
    let signals = Signals::take_over()?;
    let cores = if options.binds { cores::allowed() } else { Vec::new() };
    let start = |pe| children::start(options, pe, cores::share(&cores, pe, options.pes));
    let started = (0..options.pes).map(|pe| start(pe).map(|(child, socket)| (Some(child), socket)));
    let (children, sockets): (Vec<_>, Vec<_>) = started.collect::<io::Result<_>>()?;
    let mut supervisor = Supervisor { children, server: Server::new(sockets), status: None, deadline: None };
    while supervisor.children.iter().any(Option::is_some) && supervisor.deadline.is_none_or(|at| Instant::now() < at) {
        for pe in supervisor.wait(&signals)? {
            supervisor.serve(pe);
        }
        while let Some(signal) = signals.next_to_stop_us() {
            supervisor.end(128 + signal, None);
        }
        while let Some((child, status)) = children::reap() {
            if let Some(pe) = supervisor.children.iter().position(|known| *known == Some(child)) {
                supervisor.ended(pe, status);
            }
        }
        let absent = |pe: &usize| supervisor.children[*pe].is_none() && supervisor.server.is_waiting_for(*pe);
        if let Some(pe) = (0..options.pes).find(absent) {
            supervisor.fail(
                supervisor.status.unwrap_or(1),
                &format!("PE {pe} has exited, but others wait for it in shmem_init"),
            );
        }
    }
    if supervisor.deadline.is_some() {
        children::kill_all();
    }
    Ok(supervisor.status.unwrap_or(0))
}

impl Supervisor {
    /// Waits for news, and returns the PEs that have sent some.
    fn wait(&self, signals: &Signals) -> io::Result<Vec<usize>> {
        let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
        let (pes, mut watched): (Vec<_>, Vec<_>) = self.server.sockets().map(|(pe, fd)| (pe, watch(fd))).unzip();
        watched.push(PollFd::new(signals, PollFlags::IN));
        let tick = self.deadline.map(|_| Timespec { tv_sec: 0, tv_nsec: 50_000_000 });
        rustix::io::retry_on_intr(|| poll(&mut watched, tick.as_ref()))?;
        Ok(pes.into_iter().zip(watched).filter(|(_, fd)| !fd.revents().is_empty()).map(|(pe, _)| pe).collect())
    }

    fn serve(&mut self, pe: usize) {
        if let Some(status) = self.server.serve(pe) {
            self.end(status, Some(pe));
        }
    }

    fn ended(&mut self, pe: usize, status: std::process::ExitStatus) {
        use std::os::unix::process::ExitStatusExt;

        self.children[pe] = None;
        // Its last words may ask for a status.
        self.serve(pe);
        match (status.code(), self.server.state(pe)) {
            (None, _) => self.fail(128 + status.signal().unwrap_or(0), &format!("PE {pe} ended by {status}")),
            (Some(0), PeState::Joined) => self.fail(1, &format!("PE {pe} exited without shmem_finalize")),
            (Some(0), _) => {}
            // Nobody waits for it any more, so the others may finish their work.
            (Some(code), PeState::Finalized) => {
                if self.deadline.is_none() {
                    self.status.get_or_insert(code);
                }
            }
            (Some(code), _) => self.fail(code, &format!("PE {pe} exited with status {code}")),
        }
    }

    fn fail(&mut self, status: i32, why: &str) {
        if self.deadline.is_none() {
            eprintln!("oshrun: {why}");
            self.end(status, None);
        }
    }

    /// Tells every PE to stop, except one that is already exiting.
    fn end(&mut self, status: i32, exiting: Option<usize>) {
        if self.deadline.is_none() {
            self.status.get_or_insert(status);
            self.deadline = Some(Instant::now() + GRACE);
            let others = self.children.iter().enumerate().filter(|(pe, _)| Some(*pe) != exiting);
            others.filter_map(|(_, child)| *child).for_each(|child| child.signal(libc::SIGTERM));
        }
    }
}
