//! What the kernel knows of a connection's path.

use std::os::fd::AsRawFd;

use linux_raw_sys::net::tcp_info;

use crate::base::socket::Socket;

pub(in crate::rail) struct TcpInfo {
    info: tcp_info,
    /// Bytes that have come and are unread.
    waiting: u64,
}

impl TcpInfo {
    pub fn of(socket: &Socket) -> Option<Self> {
        // SAFETY: its fields are all integers. An older kernel leaves the later ones zero.
        let mut info: tcp_info = unsafe { std::mem::zeroed() };
        let mut size = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes to `info`.
        let answered = unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut size)
                == 0
        };
        let waiting = rustix::io::ioctl_fionread(socket).ok()?;
        answered.then_some(Self { info, waiting })
    }

    /// Whether the far kernel has acknowledged all that we could send.
    pub fn is_acknowledged(&self) -> bool {
        self.info.tcpi_unacked == 0 && (self.info.tcpi_notsent_bytes == 0 || self.info.tcpi_snd_wnd == 0)
    }

    pub fn millis_since_sending(&self) -> u32 {
        self.info.tcpi_last_data_sent
    }

    /// Whether all is acknowledged, or the far kernel has just sent something.
    pub fn path_works(&self) -> bool {
        // The round trip is in microseconds, so this allows two of them, or 15 ms.
        let acknowledging = self.info.tcpi_last_ack_recv < (self.info.tcpi_rtt / 500).max(15);
        self.waiting > 0 || self.is_acknowledged() || acknowledging
    }
}
