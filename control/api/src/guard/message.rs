//! A message on the guard socket: a zero byte that carries any descriptors, then a line of JSON.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use zeroize::Zeroizing;

use crate::MAX_BODY;

/// The kernel's own limit, so that no message is cut and leaks the descriptors that did arrive.
const MAX_DESCRIPTORS: usize = 253;

pub struct Message {
    pub descriptors: Vec<OwnedFd>,
    pub line: Zeroizing<Vec<u8>>,
}

pub async fn send(
    stream: &mut UnixStream,
    descriptors: &[BorrowedFd<'_>],
    content: &impl Serialize,
) -> io::Result<()> {
    let mut line = Zeroizing::new(serde_json::to_vec(content)?);
    line.push(b'\n');
    let socket = stream.as_raw_fd();
    let descriptors = Vec::from_iter(descriptors.iter().map(AsRawFd::as_raw_fd));
    let send_byte = || {
        let rights = [ControlMessage::ScmRights(&descriptors)];
        let byte = [IoSlice::new(&[0])];
        let sent = sendmsg::<()>(socket, &byte, &rights, MsgFlags::MSG_NOSIGNAL, None);
        Ok(sent?)
    };
    stream.async_io(Interest::WRITABLE, send_byte).await?;
    stream.write_all(&line).await
}

pub async fn receive(stream: &mut UnixStream) -> io::Result<Message> {
    let socket = stream.as_raw_fd();
    let received = stream.async_io(Interest::READABLE, || receive_byte(socket));
    let (byte, descriptors) = received.await?;
    if byte != 0 {
        return Err(io::Error::other(
            "`postern guard` is older than the gateway; use the gateway's binary",
        ));
    }
    let mut line = Zeroizing::new(Vec::new());
    let mut reader = BufReader::new(stream.take(MAX_BODY as u64));
    reader.read_until(b'\n', &mut line).await?;
    if line.last() != Some(&b'\n') {
        let problem = "the message is cut short or too large";
        return Err(io::Error::new(ErrorKind::UnexpectedEof, problem));
    }
    Ok(Message { descriptors, line })
}

fn receive_byte(socket: RawFd) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut byte = [0];
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let mut data = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket, &mut data, Some(&mut control), flags)?;
    let descriptors = message
        .cmsgs()?
        .flat_map(|control| match control {
            ControlMessageOwned::ScmRights(descriptors) => descriptors,
            _ => Vec::new(),
        })
        // SAFETY: the kernel has just made this descriptor for us, and nothing else owns it.
        .map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
        .collect();
    Ok((byte[0], descriptors))
}
