//! Netlink requests that the kernel answers before `send` returns, so that they need no await.

use std::io;

use netlink_packet_core::{
    NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use netlink_sys::{Socket, SocketAddr};

const REPLY_BYTES: usize = 4096;

/// A non-blocking socket to the kernel, in the namespace of the calling thread.
pub(super) fn open(protocol: isize) -> io::Result<Socket> {
    let mut socket = Socket::new(protocol)?;
    socket.bind_auto()?;
    socket.connect(&SocketAddr::new(0, 0))?;
    socket.set_cap_ack(true)?;
    socket.set_non_blocking(true)?;
    Ok(socket)
}

pub(super) fn request<T: NetlinkSerializable>(message: T, flags: u16) -> NetlinkMessage<T> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut request = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    request.finalize();
    request
}

/// Sends the requests in one datagram. Returns the replies, or the kernel's first complaint.
pub(super) fn exchange<T: NetlinkSerializable + NetlinkDeserializable>(
    socket: &Socket,
    requests: &[NetlinkMessage<T>],
) -> io::Result<Vec<T>> {
    let mut datagram = Vec::new();
    for request in requests {
        let start = datagram.len();
        datagram.resize(start + request.buffer_len(), 0);
        request.serialize(&mut datagram[start..]);
    }
    socket.send(&datagram, 0)?;

    // Read to the end even after a complaint, or the next exchange would find these replies.
    let mut replies = Vec::new();
    let mut complaint = None;
    loop {
        let mut reply = Vec::with_capacity(REPLY_BYTES);
        match socket.recv(&mut reply, 0) {
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) => return Err(error),
        }
        match NetlinkMessage::<T>::deserialize(&reply).map(|message| message.payload) {
            Ok(NetlinkPayload::InnerMessage(message)) => replies.push(message),
            Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                complaint.get_or_insert(error.to_io());
            }
            Ok(_) => {}
            Err(error) => {
                complaint.get_or_insert(io::Error::other(error));
            }
        }
    }
    complaint.map_or(Ok(replies), Err)
}
