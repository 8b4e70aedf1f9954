//! Sending without a copy: `vmsplice` puts references to our pages in a pipe, and `splice` passes them to a socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::pipe::PipeFlags;

use crate::base::fork::Unshared;
use crate::base::logging::log_once;
use crate::base::socket::Socket;
use crate::base::sync::lock;
use crate::memory::span::Span;
use crate::rail::syscall::count;

const PIPE_BYTES: usize = 1 << 20;
/// An ordinary user may have 64 pipes of this size among all their processes, and then gets only tiny ones.
const MOST_PIPES: usize = 8;

/// The pipes that an engine's lanes share. A lane that finds none copies instead.
#[derive(Default)]
pub(super) struct Pipes {
    empty: Mutex<Vec<Pipe>>,
    /// Each pipe holds a clone, which counts them.
    tally: Arc<()>,
    /// The kernel has refused one since the last clearing.
    refused: AtomicBool,
}

impl Pipes {
    pub fn take(&self) -> Option<Pipe> {
        let mut empty = lock(&self.empty);
        if empty.is_empty() && Arc::strong_count(&self.tally) <= MOST_PIPES && !self.refused.load(Relaxed) {
            empty.extend(Pipe::new(&self.tally).inspect_err(|error| {
                log_once!(info, "TCP copies what it sends whenever it cannot splice, since {error}");
                self.refused.store(true, Relaxed);
            }));
        }
        empty.pop()
    }

    pub fn put(&self, pipe: Pipe) {
        lock(&self.empty).push(pipe);
    }

    pub fn clear(&self) {
        lock(&self.empty).clear();
        self.refused.store(false, Relaxed);
    }
}

pub(super) struct Pipe {
    _counted: Arc<()>,
    read: Unshared<OwnedFd>,
    write: Unshared<OwnedFd>,
    held: usize,
}

impl Pipe {
    fn new(tally: &Arc<()>) -> io::Result<Self> {
        let failed = |what: &str, error: io::Error| io::Error::other(format!("{what} failed: {error}"));
        let (read, write) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
            .and_then(|(read, write)| rustix::pipe::fcntl_setpipe_size(&write, PIPE_BYTES).map(|_| (read, write)))
            .map_err(|error| failed("making a pipe (see fs.pipe-user-pages-soft)", error.into()))?;
        let mut pipe =
            Self { _counted: Arc::clone(tally), read: Unshared::new(read), write: Unshared::new(write), held: 0 };
        // A container's profile may forbid either call. Once pages are in the pipe, it is too late to copy them.
        // So one byte is passed to a second pipe: the kernel refuses a pipe's own other end.
        let (_read, scratch) =
            rustix::pipe::pipe_with(PipeFlags::CLOEXEC).map_err(|error| failed("making a pipe", error.into()))?;
        let taken = pipe.fill(&[Span::of(b"?")]).map_err(|error| failed("vmsplice", error))?;
        let passed = pipe.pass_on(&scratch, taken).map_err(|error| failed("splice", error))?;
        if taken != 1 || passed != 1 {
            return Err(io::Error::other("a trial of vmsplice and splice moved nothing"));
        }
        pipe.held = 0;
        Ok(pipe)
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    /// Takes references to a prefix of the spans, and returns its length.
    pub fn fill(&mut self, spans: &[Span]) -> io::Result<usize> {
        // SAFETY: the kernel only reads these pages, keeps them alive itself, and reports a span that is not mapped.
        let result = unsafe {
            libc::vmsplice(self.write.as_raw_fd(), spans.as_ptr().cast(), spans.len(), libc::SPLICE_F_NONBLOCK)
        };
        count(result).inspect(|taken| self.held += taken)
    }

    /// Passes on as much as the socket takes.
    pub fn drain(&mut self, socket: &Socket) -> io::Result<()> {
        if self.held > 0 {
            self.held -= without_sigpipe(|| self.pass_on(socket, self.held), self.held)?;
        }
        Ok(())
    }

    fn pass_on(&self, to: &impl AsFd, bytes: usize) -> io::Result<usize> {
        let (from, to) = (self.read.as_raw_fd(), to.as_fd().as_raw_fd());
        // SAFETY: it passes only descriptors.
        count(unsafe { libc::splice(from, null_mut(), to, null_mut(), bytes, libc::SPLICE_F_NONBLOCK) })
    }
}

/// `splice` has no `MSG_NOSIGNAL`, and the signal would end a C program whose peer has gone.
fn without_sigpipe(splice: impl FnOnce() -> io::Result<usize>, wanted: usize) -> io::Result<usize> {
    // SAFETY: zeroed sets and times are valid, and the calls only concern this thread's signals.
    unsafe {
        let (mut sigpipe, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
        let was_blocked = libc::sigismember(&before, libc::SIGPIPE) == 1;
        // One that is pending already is the program's, and ours would merge with it.
        let mut pending = std::mem::zeroed();
        let was_pending =
            was_blocked && libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGPIPE) == 1;
        let result = splice();
        // A call that fails after sending some bytes raises it too.
        if !was_pending && !result.as_ref().is_ok_and(|sent| *sent == wanted || *sent == 0) {
            libc::sigtimedwait(&sigpipe, null_mut(), &std::mem::zeroed());
        }
        if !was_blocked {
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::base::socket::share;
    use crate::base::sync::without_signals;

    fn is_sigpipe_pending() -> bool {
        // SAFETY: zeroes are a valid set, and the calls only fill it in and read it.
        unsafe {
            let mut pending = std::mem::zeroed();
            libc::sigpending(&mut pending);
            libc::sigismember(&pending, libc::SIGPIPE) == 1
        }
    }

    /// A new pipe that holds four bytes, and the two ends of a connection.
    fn filled_pipe() -> (Pipe, Socket, UnixStream) {
        let mut pipe = Pipe::new(&Arc::default()).unwrap();
        assert_eq!(pipe.fill(&[Span::of(b"data")]).unwrap(), 4);
        let (ours, theirs) = UnixStream::pair().unwrap();
        (pipe, share(ours.into()), theirs)
    }

    #[test]
    fn the_trial_leaves_nothing_in_a_new_pipe() {
        let (mut pipe, ours, mut theirs) = filled_pipe();
        pipe.drain(&ours).unwrap();
        drop(ours);
        let mut received = Vec::new();
        theirs.read_to_end(&mut received).unwrap();
        assert!(pipe.is_empty());
        assert_eq!(received, b"data");
    }

    #[test]
    fn a_caller_that_blocks_sigpipe_is_left_only_with_its_own() {
        polyrail_lab::alone(|| {
            let (mut pipe, ours, _) = filled_pipe();
            without_signals(|| {
                assert_eq!(pipe.drain(&ours).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
                assert!(!is_sigpipe_pending());
                // SAFETY: the signal is blocked.
                unsafe { libc::raise(libc::SIGPIPE) };
                pipe.drain(&ours).unwrap_err();
                assert!(is_sigpipe_pending());
                // SAFETY: it installs no handler, and discards the pending signal.
                unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
            });
        });
    }
}
