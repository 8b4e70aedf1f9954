//! What the rails' system calls have in common.

use std::io;
use std::os::fd::AsRawFd;

use crate::base::socket::Socket;

/// Turns a system call's return value into a count, where "would block" is zero.
pub(super) fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).or_else(|_| match io::Error::last_os_error() {
        error if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(0),
        error => Err(error),
    })
}

/// Gives how many bytes the socket took. A peer that has gone raises no signal.
pub(super) fn send_bytes(socket: &Socket, bytes: &[u8], flags: i32) -> io::Result<usize> {
    // SAFETY: the kernel only reads a live slice.
    count(unsafe { libc::send(socket.as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), flags | libc::MSG_NOSIGNAL) })
}

pub(super) fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")
}
