//! What passes on a host lane's socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use polyrail_proto::RegionId;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};

use crate::base::socket::Socket;
use crate::memory::gpu::ipc::IpcHandle;
use crate::rail::syscall::hung_up;

/// Look at the rings.
pub(super) const WAKE: u8 = 0;
/// The descriptor holds the rings.
pub(super) const RINGS: u8 = 1;
/// The descriptor maps this region.
pub(super) const SHARE: u8 = 2;
/// This region has been deregistered, so unmap it.
pub(super) const FORGET: u8 = 3;
/// An [`IpcHandle`] follows, which maps this region of GPU memory.
pub(super) const SHARE_GPU: u8 = 4;

pub(super) struct Message {
    pub kind: u8,
    pub region: RegionId,
    pub file: Option<OwnedFd>,
    pub ipc_handle: IpcHandle,
}

pub(super) fn send(socket: &Socket, kind: u8, region: RegionId, file: Option<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let (kind, region) = ([kind], region.to_le_bytes());
    rustix::net::sendmsg(socket, &[IoSlice::new(&kind), IoSlice::new(&region)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(super) fn send_ipc_handle(socket: &Socket, region: RegionId, ipc_handle: &IpcHandle) -> io::Result<()> {
    rustix::net::send(socket, &[&[SHARE_GPU][..], &region.to_le_bytes(), &ipc_handle.0].concat(), SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(super) fn receive(socket: &Socket) -> io::Result<Option<Message>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let (mut kind, mut region, mut ipc_handle) = ([0], [0; 8], IpcHandle([0; IpcHandle::SIZE]));
    let parts = &mut [IoSliceMut::new(&mut kind), IoSliceMut::new(&mut region), IoSliceMut::new(&mut ipc_handle.0)];
    match rustix::net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Ok(received) if received.bytes == 0 => return Err(hung_up()),
        result => result?,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(Some(Message { kind: kind[0], region: RegionId::from_le_bytes(region), file, ipc_handle }))
}
