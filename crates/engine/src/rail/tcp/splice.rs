//! Sending without a copy: `vmsplice` puts references to our pages in a pipe, and `splice` passes them to a socket.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Mutex;

use rustix::pipe::PipeFlags;

use crate::fork::Unshared;
use crate::memory::copy::Span;
use crate::rail::{Socket, count};
use crate::sync::lock;

const PIPE_BYTES: usize = 1 << 20;
const MOST_KEPT: usize = 8;

/// Empty pipes. Lanes share them, since an ordinary user may have only a few dozen of this size.
#[derive(Default)]
pub(super) struct Pipes(Mutex<Vec<Pipe>>);

impl Pipes {
    pub fn take(&self) -> Option<Pipe> {
        let kept = lock(&self.0).pop();
        kept.or_else(|| Pipe::new().ok())
    }

    pub fn put(&self, pipe: Pipe) {
        let mut kept = lock(&self.0);
        if kept.len() < MOST_KEPT {
            kept.push(pipe);
        }
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

pub(super) struct Pipe {
    read: Unshared<OwnedFd>,
    write: Unshared<OwnedFd>,
    held: usize,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (read, write) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        rustix::pipe::fcntl_setpipe_size(&write, PIPE_BYTES)?;
        Ok(Self { read: Unshared::new(read), write: Unshared::new(write), held: 0 })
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
            let (from, to) = (self.read.as_raw_fd(), socket.as_raw_fd());
            // SAFETY: it passes only descriptors.
            let splice =
                || count(unsafe { libc::splice(from, null_mut(), to, null_mut(), self.held, libc::SPLICE_F_NONBLOCK) });
            self.held -= without_sigpipe(splice, self.held)?;
        }
        Ok(())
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
