//! Starting, reaping and killing the job's processes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use crate::options::Options;

/// A process of ours that has not been reaped, so that its id is still its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Child(libc::pid_t);

impl Child {
    pub fn signal(self, signal: i32) {
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(self.0, signal) };
    }
}

/// Starts a PE, and returns our end of its PMI socket too. Only PE 0 gets standard input.
pub fn start(options: &Options, pe: usize, cores: Option<libc::cpu_set_t>) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) =
        UnixStream::pair().map_err(|error| io::Error::other(format!("cannot start PE {pe}: {error}")))?;
    let (socket, parent) = (theirs.as_raw_fd(), std::process::id());
    let mut command = Command::new(&options.program);
    command.args(&options.arguments).envs(options.variables.iter().cloned());
    command.env("PMI_FD", socket.to_string()).env("PMI_RANK", pe.to_string()).env("PMI_SIZE", options.pes.to_string());
    command.stdin(if pe == 0 { Stdio::inherit() } else { Stdio::null() });
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            cores.inspect(|cores| _ = libc::sched_setaffinity(0, size_of_val(cores), cores));
            libc::fcntl(socket, libc::F_SETFD, 0);
            libc::sigprocmask(libc::SIG_UNBLOCK, &watched_signals(), std::ptr::null_mut());
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            if libc::getppid() as u32 == parent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        })
    };
    let failed = |error: io::Error| io::Error::new(error.kind(), format!("cannot run {:?}: {error}", options.program));
    Ok((Child(command.spawn().map_err(failed)?.id() as libc::pid_t), ours))
}

pub fn reap() -> Option<(Child, ExitStatus)> {
    let mut status = 0;
    // SAFETY: it only fills in `status`.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Child(pid), ExitStatus::from_raw(status)))
}

/// Kills our children, and then theirs, which become ours as their parents die.
pub fn kill_all() {
    while let Some(all) = Some(children()).filter(|all| !all.is_empty()) {
        all.iter().for_each(|child| child.signal(libc::SIGKILL));
        // SAFETY: a null status is allowed.
        all.iter().for_each(|child| _ = unsafe { libc::waitpid(child.0, std::ptr::null_mut(), 0) });
    }
}

fn children() -> Vec<Child> {
    let ours = |entry: std::fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        let parent = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok()?;
        (parent == std::process::id()).then_some(Child(pid))
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(ours).collect()
}

fn watched_signals() -> libc::sigset_t {
    // SAFETY: a zeroed set is empty, and the calls only touch it and `action`.
    unsafe {
        let (mut set, mut action) = (std::mem::zeroed(), std::mem::zeroed::<libc::sigaction>());
        for signal in [libc::SIGCHLD, libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            // One that we were told to ignore, as by `nohup`, would be reported all the same if it were blocked.
            if libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction != libc::SIG_IGN {
                libc::sigaddset(&mut set, signal);
            }
        }
        set
    }
}

/// Readable when a child has ended or we are told to stop.
pub struct Signals(OwnedFd);

impl Signals {
    /// Also makes us the parent of any orphan below us.
    pub fn take_over() -> io::Result<Self> {
        // SAFETY: the calls only read the set, and the new descriptor has no other owner.
        unsafe {
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong);
            let set = watched_signals();
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self(OwnedFd::from_raw_fd(fd))),
            }
        }
    }

    pub fn next_to_stop_us(&self) -> Option<i32> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        let mut next = || rustix::io::read(&self.0, &mut info).ok().and(info.first_chunk().copied());
        std::iter::from_fn(|| next().map(i32::from_ne_bytes)).find(|signal| *signal != libc::SIGCHLD)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
