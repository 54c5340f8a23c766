//! virtio-net on a tap. Frames pass with their virtio header, so checksums and TCP segmentation are
//! left to whichever kernel needs them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC,
};
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestMemoryMmap};

use super::virtio::{BUDGET, Backend, Description, Request, Served, Wait, next_request};

const HEADER: usize = 12;
/// The header's last field, which the tap leaves alone.
const BUFFER_COUNT: std::ops::Range<usize> = 10..HEADER;
/// The header, an Ethernet header with a VLAN tag, and the largest IPv6 packet.
const MAX_FRAME: usize = HEADER + 18 + 40 + 65_535;
const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

pub struct Net {
    tap: File,
    mac: [u8; 6],
    incoming: Vec<u8>,
    /// The length of a frame in `incoming` that waits for a buffer. A snapshot drops it.
    waiting: Option<usize>,
    outgoing: Vec<u8>,
}

impl Net {
    pub fn new(tap: File, mac: [u8; 6]) -> io::Result<Self> {
        let size = HEADER as libc::c_int;
        // SAFETY: the request reads one `int` through the pointer.
        Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &size) })?;
        Ok(Self::over(tap, mac))
    }

    /// `tap` is set up already.
    pub(super) fn over(tap: File, mac: [u8; 6]) -> Self {
        Self {
            tap,
            mac,
            incoming: vec![0; MAX_FRAME],
            waiting: None,
            outgoing: vec![0; MAX_FRAME],
        }
    }

    fn receive(&mut self, queue: &mut Queue, memory: &GuestMemoryMmap) -> Served<Wait> {
        for _ in 0..BUDGET {
            let frame = self.waiting.take();
            let length = match frame.map_or_else(|| self.tap.read(&mut self.incoming), Ok) {
                Ok(length) => length.min(MAX_FRAME),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(Wait::DoorbellOrInput(self.tap.as_raw_fd()));
                }
                // The tap is gone, and polling it would spin.
                Err(_) => return Ok(Wait::Doorbell),
            };
            let Some(buffer) = next_request(queue, memory)? else {
                self.waiting = Some(length);
                return Ok(Wait::Doorbell);
            };
            self.incoming[BUFFER_COUNT].copy_from_slice(&1u16.to_le_bytes());
            let head = buffer.head_index();
            let delivered = scatter(&self.incoming[..length], buffer, memory);
            queue.add_used(memory, head, if delivered { length as u32 } else { 0 })?;
        }
        Ok(Wait::Nothing)
    }

    /// Returns whether the queue is empty.
    fn transmit(&mut self, queue: &mut Queue, memory: &GuestMemoryMmap) -> Served<bool> {
        for _ in 0..BUDGET {
            let Some(request) = next_request(queue, memory)? else {
                return Ok(true);
            };
            let head = request.head_index();
            if let Some(frame) = gather(request, memory, &mut self.outgoing) {
                // The tap refuses a malformed frame, which is then lost as on any network.
                let _ = self.tap.write(frame);
            }
            queue.add_used(memory, head, 0)?;
        }
        Ok(false)
    }
}

impl Backend for Net {
    fn describe(&self) -> Description {
        let features = [
            VIRTIO_NET_F_MAC,
            VIRTIO_NET_F_CSUM,
            VIRTIO_NET_F_HOST_TSO4,
            VIRTIO_NET_F_HOST_TSO6,
            VIRTIO_NET_F_GUEST_CSUM,
            VIRTIO_NET_F_GUEST_TSO4,
            VIRTIO_NET_F_GUEST_TSO6,
        ];
        Description {
            id: VIRTIO_ID_NET,
            features: features.iter().map(|bit| 1 << bit).sum(),
            queues: 2,
            config: self.mac.into(),
        }
    }

    fn activate(&mut self, features: u64) -> io::Result<()> {
        let offloads = [
            (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
            (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
            (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
        ];
        let accepted = offloads.iter().filter(|(bit, _)| features & 1 << bit != 0);
        let flags: libc::c_ulong = accepted.map(|&(_, flag)| libc::c_ulong::from(flag)).sum();
        // SAFETY: the request takes its argument by value.
        Errno::result(unsafe { libc::ioctl(self.tap.as_raw_fd(), libc::TUNSETOFFLOAD, flags) })?;
        Ok(())
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> Served<Wait> {
        let all_sent = self.transmit(&mut queues[TRANSMIT], memory)?;
        let wait = self.receive(&mut queues[RECEIVE], memory)?;
        Ok(if all_sent { wait } else { Wait::Nothing })
    }
}

/// Returns whether all of `frame` fitted. A short frame walks only the first descriptors.
fn scatter(mut frame: &[u8], buffer: Request, memory: &GuestMemoryMmap) -> bool {
    for descriptor in buffer.writable() {
        let (part, rest) = frame.split_at(frame.len().min(descriptor.len() as usize));
        if memory.write_slice(part, descriptor.addr()).is_err() {
            return false;
        }
        if rest.is_empty() {
            return true;
        }
        frame = rest;
    }
    false
}

fn gather<'a>(
    request: Request,
    memory: &GuestMemoryMmap,
    buffer: &'a mut [u8],
) -> Option<&'a [u8]> {
    let mut length = 0;
    for descriptor in request.readable() {
        let part = buffer.get_mut(length..length + descriptor.len() as usize)?;
        memory.read_slice(part, descriptor.addr()).ok()?;
        length += part.len();
    }
    Some(&buffer[..length])
}
