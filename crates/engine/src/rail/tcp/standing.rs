//! What the kernel knows of a connection's path.

use std::os::fd::AsRawFd;

use crate::rail::Socket;

// Offsets of 32-bit fields in `struct tcp_info`, which only ever grows. libc lacks the later ones.
const UNACKED: usize = 24;
const MILLIS_SINCE_SENDING: usize = 44;
const MILLIS_SINCE_ACK: usize = 56;
const ROUND_TRIP_MICROS: usize = 68;
const UNSENT: usize = 144;
const PEER_WINDOW: usize = 228;

pub(in crate::rail) struct Standing {
    info: [u32; 64],
    /// Bytes that have come and are unread.
    waiting: i32,
}

impl Standing {
    pub fn of(socket: &Socket) -> Option<Self> {
        let (mut info, mut waiting) = ([0u32; 64], 0i32);
        let mut size = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes to `info`, and one `int` to `waiting`.
        let answered = unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut size)
                == 0
                && libc::ioctl(socket.as_raw_fd(), libc::FIONREAD, &mut waiting) == 0
        };
        answered.then_some(Self { info, waiting })
    }

    fn field(&self, offset: usize) -> u32 {
        self.info[offset / 4]
    }

    /// Whether the far kernel has acknowledged all that we could send.
    pub fn is_acknowledged(&self) -> bool {
        self.field(UNACKED) == 0 && (self.field(UNSENT) == 0 || self.field(PEER_WINDOW) == 0)
    }

    pub fn millis_since_sending(&self) -> u32 {
        self.field(MILLIS_SINCE_SENDING)
    }

    /// Whether all is acknowledged, or the far kernel has just sent something.
    pub fn path_works(&self) -> bool {
        let acknowledging = self.field(MILLIS_SINCE_ACK) < (self.field(ROUND_TRIP_MICROS) / 500).max(15);
        self.waiting > 0 || self.is_acknowledged() || acknowledging
    }
}
