//! virtio-net on a tap. Frames pass with their virtio header, so checksums and TCP segmentation are
//! left to whichever kernel needs them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC,
};
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::GuestMemoryMmap;

use super::buffers::Buffers;
use super::virtio::{Backend, Description, Served, Wait, next_request};

const HEADER: usize = 12;
/// The header's last field, which the tap leaves alone.
const BUFFER_COUNT_AT: usize = 10;
/// The header, an Ethernet header with a VLAN tag, and the largest IPv6 packet.
const MAX_FRAME: usize = HEADER + 18 + 40 + 65_535;
/// Frames passed one way before the guest is told and the other way gets its turn. Few, so that the
/// guest works on them while the next ones are copied.
const BATCH: usize = 4;
const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

pub struct Net {
    tap: File,
    mac: [u8; 6],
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
        Self { tap, mac }
    }

    fn receive(&self, queue: &mut Queue, memory: &GuestMemoryMmap) -> Served<Wait> {
        for _ in 0..BATCH {
            let Some(request) = next_request(queue, memory)? else {
                return Ok(Wait::Doorbell);
            };
            let head = request.head_index();
            let buffers = Buffers::of(request.writable(), memory).filter(|it| it.length() > HEADER);
            match buffers.map_or(Ok(0), |buffers| self.read_frame(buffers)) {
                Ok(length) => queue.add_used(memory, head, length as u32)?,
                Err(error) => {
                    queue.go_to_previous_position();
                    return Ok(match error.kind() {
                        io::ErrorKind::WouldBlock => Wait::DoorbellOrInput(self.tap.as_raw_fd()),
                        // The tap is gone, and polling it would spin.
                        _ => Wait::Doorbell,
                    });
                }
            }
        }
        Ok(Wait::Nothing)
    }

    fn read_frame(&self, mut buffers: Buffers) -> io::Result<usize> {
        let length = buffers.receive(&self.tap)?;
        buffers.take(BUFFER_COUNT_AT);
        buffers.fill(&1u16.to_le_bytes());
        Ok(length)
    }

    /// Returns whether the queue is empty.
    fn transmit(&self, queue: &mut Queue, memory: &GuestMemoryMmap) -> Served<bool> {
        for _ in 0..BATCH {
            let Some(request) = next_request(queue, memory)? else {
                return Ok(true);
            };
            let head = request.head_index();
            let frame = Buffers::of(request.readable(), memory);
            if let Some(frame) = frame.filter(|frame| frame.length() <= MAX_FRAME) {
                // The tap refuses a malformed frame, which is then lost as on any network.
                let _ = frame.send(&self.tap);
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
