//! Sending without a copy: `vmsplice` puts references to our pages in a pipe, and `splice` passes them to a socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::pipe::PipeFlags;

use crate::fork::Unshared;
use crate::memory::copy::Span;
use crate::monitor::log_once;
use crate::rail::{Socket, count};
use crate::sync::lock;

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
        pipe.fill(&[]).map_err(|error| failed("vmsplice", error))?;
        pipe.pass_on(&pipe.write, 0).map_err(|error| failed("splice", error))?;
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
        let result = splice();
        if libc::sigismember(&before, libc::SIGPIPE) == 0 {
            // A call that fails after sending some bytes raises it too.
            if !result.as_ref().is_ok_and(|sent| *sent == wanted || *sent == 0) {
                libc::sigtimedwait(&sigpipe, null_mut(), &std::mem::zeroed());
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        }
        result
    }
}
