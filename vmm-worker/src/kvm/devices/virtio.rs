//! The virtio-mmio transport (version 2), and the thread that serves one device's queues.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::error::{Result, Step, damaged};
use crate::kvm::threads::lock;

pub const DOORBELL: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;
pub const QUEUE_SIZE: u16 = 256;
const DISK_FULL_RETRY_MS: libc::c_int = 200;

const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

pub type Request<'a> = DescriptorChain<&'a GuestMemoryMmap>;
/// An error means that the guest has broken a queue. The device then waits to be reset.
pub type Served<T> = Result<T, virtio_queue::Error>;

pub struct Description {
    pub id: u32,
    pub features: u64,
    pub queues: usize,
    pub config: Vec<u8>,
}

/// What a device's thread waits for before it serves the queues again.
#[derive(Debug, PartialEq)]
pub enum Wait {
    Nothing,
    Doorbell,
    DoorbellOrInput(RawFd),
    Time(Duration),
    /// The host's disk is full, and the request is back in its queue.
    DiskSpace,
}

pub trait Backend: Send {
    fn describe(&self) -> Description;
    fn activate(&mut self, features: u64) -> io::Result<()>;
    /// Serves a few requests of each queue, each to its end. Then the guest is told, and a pause
    /// gets its turn.
    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> Served<Wait>;
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Virtio {
    description: Description,
    /// The description's, until it is changed.
    config: Mutex<Vec<u8>>,
    memory: GuestMemoryMmap,
    line: EventFd,
    doorbell: EventFd,
    /// Outside the lock, so an interrupt handler never waits for a slow disk.
    interrupt_status: AtomicU32,
    paused: AtomicBool,
    stalled: AtomicBool,
    inner: Mutex<Inner>,
}

struct Inner {
    registers: Registers,
    queues: Vec<Queue>,
    backend: Box<dyn Backend>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    driver_features: u64,
    device_features_page: u32,
    driver_features_page: u32,
    selected_queue: u32,
}

#[derive(Serialize, Deserialize)]
pub struct VirtioState {
    registers: Registers,
    interrupt_status: u32,
    queues: Vec<SavedQueue>,
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

/// The queue's next request. If there is none, the guest will ring when it adds one.
pub fn next_request<'a>(
    queue: &mut Queue,
    memory: &'a GuestMemoryMmap,
) -> Served<Option<Request<'a>>> {
    match queue.iter(memory)?.next() {
        None if queue.enable_notification(memory)? => Ok(queue.iter(memory)?.next()),
        request => Ok(request),
    }
}

impl Virtio {
    pub fn new(
        backend: Box<dyn Backend>,
        memory: GuestMemoryMmap,
        line: EventFd,
    ) -> io::Result<Self> {
        let mut description = backend.describe();
        description.features |= TRANSPORT_FEATURES;
        let queues = (0..description.queues).map(|_| Queue::new(QUEUE_SIZE));
        let queues = queues.collect::<Served<_>>().map_err(io::Error::other)?;
        Ok(Self {
            config: Mutex::new(description.config.clone()),
            description,
            memory,
            line,
            doorbell: EventFd::new(EFD_NONBLOCK)?,
            interrupt_status: AtomicU32::new(0),
            paused: AtomicBool::new(true),
            stalled: AtomicBool::new(false),
            inner: Mutex::new(Inner {
                registers: Registers::default(),
                queues,
                backend,
            }),
        })
    }

    pub fn doorbell(&self) -> &EventFd {
        &self.doorbell
    }

    /// The device's thread. Returns only on failure.
    pub fn run(&self) -> Result<()> {
        loop {
            let wait = self.serve();
            self.stalled.store(wait == Wait::DiskSpace, SeqCst);
            // `poll` ignores a negative descriptor, and a negative timeout never ends.
            let (input, timeout) = match wait {
                Wait::Nothing => continue,
                Wait::Doorbell => (-1, -1),
                Wait::DoorbellOrInput(input) => (input, -1),
                Wait::Time(time) => (-1, time.as_millis() as libc::c_int + 1),
                Wait::DiskSpace => (-1, DISK_FULL_RETRY_MS),
            };
            let mut fds = [self.doorbell.as_raw_fd(), input].map(|fd| libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            });
            // SAFETY: the pointer and the count describe `fds`.
            let polled =
                unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as libc::nfds_t, timeout) };
            if polled < 0 && nix::errno::Errno::last() != nix::errno::Errno::EINTR {
                return Err(io::Error::last_os_error()).step("wait for the guest");
            }
            if fds[0].revents != 0 {
                self.doorbell.read().step("wait for the guest")?;
            }
        }
    }

    /// It is not saved.
    pub fn set_config(&self, config: Vec<u8>) {
        *lock(&self.config) = config;
        self.interrupt(VIRTIO_MMIO_INT_CONFIG);
    }

    /// Whether a request waits for room on the host's disk.
    pub fn is_stalled(&self) -> bool {
        self.stalled.load(SeqCst)
    }

    pub(super) fn serve(&self) -> Wait {
        // Checked before the lock too, or a busy device could keep it from `pause` for good.
        if self.paused.load(SeqCst) {
            return Wait::Doorbell;
        }
        let inner = &mut *lock(&self.inner);
        if self.paused.load(SeqCst) || !inner.is_active() {
            return Wait::Doorbell;
        }
        self.serve_queues(inner).unwrap_or_else(|_| {
            self.demand_reset(inner);
            Wait::Doorbell
        })
    }

    fn serve_queues(&self, inner: &mut Inner) -> Served<Wait> {
        let used_before = inner
            .queues
            .iter()
            .map(QueueT::next_used)
            .collect::<Vec<_>>();
        let wait = inner.backend.serve(&mut inner.queues, &self.memory)?;
        let mut notify = false;
        for (queue, before) in inner.queues.iter_mut().zip(used_before) {
            notify |= queue.next_used() != before && queue.needs_notification(&self.memory)?;
        }
        if notify {
            self.interrupt(VIRTIO_MMIO_INT_VRING);
        }
        Ok(wait)
    }

    pub fn pause(&self) -> io::Result<VirtioState> {
        self.paused.store(true, SeqCst);
        let mut inner = lock(&self.inner);
        inner.backend.flush()?;
        Ok(VirtioState {
            registers: inner.registers.clone(),
            interrupt_status: self.interrupt_status.load(SeqCst),
            queues: inner.queues.iter().map(|q| SavedQueue(q.state())).collect(),
        })
    }

    pub fn resume(&self) {
        self.paused.store(false, SeqCst);
        // Also stands in for any ring that came too late to be served before the pause.
        self.ring();
    }

    pub fn restore(&self, saved: &VirtioState) -> io::Result<()> {
        let inner = &mut *lock(&self.inner);
        let fits = |queue: &SavedQueue| queue.0.max_size == QUEUE_SIZE;
        if saved.queues.len() != inner.queues.len() || !saved.queues.iter().all(fits) {
            return Err(damaged("the saved queues do not fit the device"));
        }
        let queues = saved.queues.iter().map(|queue| Queue::try_from(queue.0));
        inner.queues = queues.collect::<Served<_>>().map_err(io::Error::other)?;
        inner.registers = saved.registers.clone();
        if inner.is_active() {
            self.activate(inner);
        }
        // KVM may not have passed the last interrupt on before its controllers were saved.
        if saved.interrupt_status != 0 {
            self.interrupt(saved.interrupt_status);
        }
        Ok(())
    }

    pub fn read(&self, offset: u32, data: &mut [u8]) {
        data.fill(0);
        if let Some(at) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = lock(&self.config);
            data.iter_mut()
                .zip(config.iter().skip(at as usize))
                .for_each(|(to, from)| *to = *from);
        } else if let Ok(register) = <&mut [u8; 4]>::try_from(data) {
            *register = self.read_register(offset).to_le_bytes();
        }
    }

    fn read_register(&self, offset: u32) -> u32 {
        let selected_queue = |read: fn(&Queue) -> u32| {
            let inner = lock(&self.inner);
            let queue = inner.queues.get(inner.registers.selected_queue as usize);
            queue.map_or(0, read)
        };
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.description.id,
            VIRTIO_MMIO_DEVICE_FEATURES => match lock(&self.inner).registers.device_features_page {
                page @ 0..=1 => (self.description.features >> (32 * page)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => selected_queue(|queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => selected_queue(|queue| queue.ready().into()),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(SeqCst),
            VIRTIO_MMIO_STATUS => lock(&self.inner).registers.status,
            _ => 0,
        }
    }

    pub fn write(&self, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else {
            return;
        };
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.ring(),
            VIRTIO_MMIO_INTERRUPT_ACK => drop(self.interrupt_status.fetch_and(!value, SeqCst)),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => lock(&self.inner).configure(offset, value),
        }
    }

    fn set_status(&self, mut status: u32) {
        let inner = &mut *lock(&self.inner);
        if status == 0 {
            inner.registers = Registers::default();
            inner.queues.iter_mut().for_each(Queue::reset);
            self.interrupt_status.store(0, SeqCst);
            return;
        }
        let features = inner.registers.driver_features;
        if features & !self.description.features != 0 || features & 1 << VIRTIO_F_VERSION_1 == 0 {
            status &= !(VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK);
        }
        // Only a reset clears bits.
        let was_active = inner.is_active();
        inner.registers.status |= status & 0xff;
        if inner.is_active() && !was_active {
            self.activate(inner);
        }
    }

    fn activate(&self, inner: &mut Inner) {
        let features = inner.registers.driver_features;
        for queue in &mut inner.queues {
            queue.set_event_idx(features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
        }
        let valid = inner.queues.iter().all(|q| q.is_valid(&self.memory));
        if valid && inner.backend.activate(features).is_ok() {
            self.ring();
        } else {
            self.demand_reset(inner);
        }
    }

    fn demand_reset(&self, inner: &mut Inner) {
        inner.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        self.interrupt(VIRTIO_MMIO_INT_CONFIG);
    }

    // Writing to an event fails only when it is signalled already.
    fn interrupt(&self, cause: u32) {
        self.interrupt_status.fetch_or(cause, SeqCst);
        let _ = self.line.write(1);
    }

    fn ring(&self) {
        let _ = self.doorbell.write(1);
    }
}

impl Inner {
    fn is_active(&self) -> bool {
        let relevant = VIRTIO_CONFIG_S_DRIVER_OK | VIRTIO_CONFIG_S_NEEDS_RESET;
        self.registers.status & relevant == VIRTIO_CONFIG_S_DRIVER_OK
    }

    fn configure(&mut self, offset: u32, value: u32) {
        let registers = &mut self.registers;
        let negotiating = registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0;
        // The queues were checked when the device was activated, and stay as they were.
        let queue = (self.queues.get_mut(registers.selected_queue as usize))
            .filter(|_| registers.status & VIRTIO_CONFIG_S_DRIVER_OK == 0);
        match (offset, queue) {
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => registers.device_features_page = value,
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, _) => registers.driver_features_page = value,
            (VIRTIO_MMIO_DRIVER_FEATURES, _)
                if negotiating && registers.driver_features_page < 2 =>
            {
                let shift = 32 * registers.driver_features_page;
                registers.driver_features &= !(u64::from(u32::MAX) << shift);
                registers.driver_features |= u64::from(value) << shift;
            }
            (VIRTIO_MMIO_QUEUE_SEL, _) => registers.selected_queue = value,
            (VIRTIO_MMIO_QUEUE_NUM, Some(q)) => q.set_size(value.try_into().unwrap_or(0)),
            (VIRTIO_MMIO_QUEUE_READY, Some(q)) => q.set_ready(value == 1),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, Some(q)) => q.set_desc_table_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_DESC_HIGH, Some(q)) => q.set_desc_table_address(None, Some(value)),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, Some(q)) => q.set_avail_ring_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, Some(q)) => q.set_avail_ring_address(None, Some(value)),
            (VIRTIO_MMIO_QUEUE_USED_LOW, Some(q)) => q.set_used_ring_address(Some(value), None),
            (VIRTIO_MMIO_QUEUE_USED_HIGH, Some(q)) => q.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }
}
