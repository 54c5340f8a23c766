//! Just enough netlink for a handful of requests, which keeps a library out of every VM's memory.

use std::fs::File;
use std::io::{self, Read, Write};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
/// The most that the kernel puts in one datagram.
const DATAGRAM_BYTES: usize = 32 << 10;

pub(crate) struct Netlink(File);

impl Netlink {
    pub(crate) fn open(protocol: SockProtocol) -> io::Result<Netlink> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        Ok(Netlink(socket.into()))
    }

    /// Sends a request and waits until it is acknowledged.
    pub(crate) fn change(&mut self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        self.exchange(kind, flags | libc::NLM_F_ACK, body).map(drop)
    }

    /// The body of every message that answers the request.
    pub(crate) fn list(&mut self, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, libc::NLM_F_DUMP, body)
    }

    fn exchange(&mut self, kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST) as u16;
        let sequence_and_port = [0; 8];
        let request: [&[u8]; 5] = [
            &length.to_ne_bytes(),
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &sequence_and_port,
            body,
        ];
        self.0.write_all(&request.concat())?;

        let mut answers = Vec::new();
        let mut datagram = vec![0; DATAGRAM_BYTES];
        loop {
            let length = self.0.read(&mut datagram)?;
            let mut rest = &datagram[..length];
            while let Some((kind, body)) = take_message(&mut rest) {
                if ![libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&kind) {
                    answers.push(body.to_vec());
                    continue;
                }
                return match body.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
                    0 => Ok(answers),
                    negated => Err(io::Error::from_raw_os_error(-negated)),
                };
            }
        }
    }
}

fn take_message<'a>(rest: &mut &'a [u8]) -> Option<(i32, &'a [u8])> {
    let length = u32::from_ne_bytes(*rest.first_chunk()?) as usize;
    let kind = u16::from_ne_bytes(*rest.get(4..)?.first_chunk()?);
    let body = rest.get(HEADER_BYTES..length)?;
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some((kind.into(), body))
}
