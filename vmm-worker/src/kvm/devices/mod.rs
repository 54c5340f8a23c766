//! The devices that this process emulates, and the bus that leads to them.
//!
//! Every address, length and value here comes from the guest. An access that reaches no device
//! reads as all ones and writes nothing.

mod balloon;
mod block;
mod buffers;
pub mod fuzzing;
mod net;
mod serial;
#[cfg(test)]
mod tests;
mod throttle;
mod virtio;

use std::fs::File;
use std::io;
use std::sync::{Arc, Barrier, Mutex};

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::layout;
use super::protocol::DeviceConfig;
use super::threads::{lock, spawn};
use crate::disk::{Disk, Stack};
use crate::error::{Result, Step};
use crate::jail;
use balloon::Balloon;
use block::Block;
use net::Net;
use serial::{Serial, SerialState};
use virtio::{Backend, Virtio, VirtioState};

const SLEEP_ENABLE: u8 = 1 << 5;
/// Its place among the virtio devices.
const BALLOON: usize = 2;

pub struct Devices {
    serial: Mutex<Serial>,
    /// In the order of `layout::VIRTIO_IRQS`.
    virtio: Vec<Arc<Virtio>>,
    /// Closing a line would take back an interrupt that KVM has not delivered yet.
    _generation_line: EventFd,
}

#[derive(Serialize, Deserialize)]
pub struct DeviceState {
    serial: SerialState,
    /// A guest that booted without a balloon never finds it.
    virtio: Vec<VirtioState>,
}

impl Devices {
    /// The devices start out paused. The interrupt controllers must be in their final state.
    pub fn new(
        vm: &VmFd,
        memory: &GuestMemoryMmap,
        config: DeviceConfig,
        saved: Option<DeviceState>,
    ) -> Result<Self> {
        let layers = config.disk_layers.into_iter();
        let layers = layers.map(|(format, slot)| (format, slot.take())).collect();
        let disk = Stack::open(layers, config.disk_size)
            .and_then(|stack| Disk::new(stack, config.live_disk.take()))
            .step("open the disk")?;
        let net = Net::new(config.tap.take(), config.mac).step("set up the tap")?;
        let freed = File::options().write(true).open(jail::FREED_PATH);
        let backends: [Box<dyn Backend>; 3] = [
            Box::new(Block::new(disk, config.disk_rates)),
            Box::new(net),
            Box::new(Balloon::new(freed.step("open the list of freed pages")?)),
        ];

        let mut virtio = Vec::new();
        for (number, backend) in backends.into_iter().enumerate() {
            let line = interrupt_line(vm, layout::VIRTIO_IRQS[number])?;
            let device = Virtio::new(backend, memory.clone(), line).step("create a device")?;
            let doorbell = IoEventAddress::Mmio(layout::virtio_address(number) + virtio::DOORBELL);
            vm.register_ioevent(device.doorbell(), &doorbell, NoDatamatch)
                .step("connect a device")?;
            if let Some(saved) = saved.as_ref().and_then(|saved| saved.virtio.get(number)) {
                device.restore(saved).step("restore a device")?;
            }
            virtio.push(Arc::new(device));
        }

        let generation_line = interrupt_line(vm, layout::GENERATION_IRQ)?;
        renew_generation_id(memory).step("set the VM generation ID")?;
        if saved.is_some() {
            generation_line.write(1).step("set the VM generation ID")?;
        }
        let serial_line = interrupt_line(vm, layout::SERIAL_IRQ)?;
        Ok(Self {
            serial: Mutex::new(Serial::new(serial_line, saved.map(|saved| saved.serial))?),
            virtio,
            _generation_line: generation_line,
        })
    }

    pub fn spawn(&self, started: &Arc<Barrier>) -> Result<()> {
        for (device, name) in self.virtio.iter().cloned().zip(["disk", "net", "balloon"]) {
            spawn(name.into(), started, move || device.run())?;
        }
        Ok(())
    }

    /// Call with the vCPUs paused. On return no device touches guest memory, and the live disk's
    /// file holds every write.
    pub fn pause(&self) -> Result<DeviceState> {
        let [disk, net, balloon] = [0, 1, BALLOON].map(|number| self.virtio[number].pause());
        Ok(DeviceState {
            serial: lock(&self.serial).state(),
            virtio: vec![
                disk.step("flush the disk")?,
                net.step("pause the network")?,
                balloon.step("pause the balloon")?,
            ],
        })
    }

    pub fn resume(&self) {
        self.virtio.iter().for_each(|device| device.resume());
    }

    pub fn set_balloon(&self, pages: u32) {
        self.virtio[BALLOON].set_config(balloon::config(pages));
    }

    pub fn is_stalled(&self) -> bool {
        self.virtio.iter().any(|device| device.is_stalled())
    }

    pub fn power_off(&self) -> ! {
        jail::exit(self.pause().map(drop))
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match data {
            [byte] if layout::SERIAL_PORTS.contains(&port) => {
                *byte = lock(&self.serial).read(port - layout::SERIAL_PORTS.start);
            }
            _ => data.fill(0xff),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        match (port, data) {
            (layout::RESET_PORT, _) => self.power_off(),
            (layout::SLEEP_PORT, [value]) if value & SLEEP_ENABLE != 0 => self.power_off(),
            (_, &[byte]) if layout::SERIAL_PORTS.contains(&port) => {
                lock(&self.serial).write(port - layout::SERIAL_PORTS.start, byte);
            }
            _ => {}
        }
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.virtio_at(address) {
            device.write(offset, data);
        }
    }

    fn virtio_at(&self, address: u64) -> Option<(&Virtio, u32)> {
        let offset = address.checked_sub(layout::VIRTIO)?;
        let device = self.virtio.get((offset / layout::VIRTIO_SIZE) as usize)?;
        Some((device, (offset % layout::VIRTIO_SIZE) as u32))
    }
}

fn interrupt_line(vm: &VmFd, irq: u32) -> Result<EventFd> {
    let line = EventFd::new(EFD_NONBLOCK).step("connect an interrupt")?;
    vm.register_irqfd(&line, irq).step("connect an interrupt")?;
    Ok(line)
}

fn renew_generation_id(memory: &GuestMemoryMmap) -> io::Result<()> {
    let mut id = [0u8; 16];
    // SAFETY: the pointer and the length describe `id`.
    if unsafe { libc::getrandom(id.as_mut_ptr().cast(), id.len(), 0) } != id.len() as isize {
        return Err(io::Error::last_os_error());
    }
    let written = memory.write_slice(&id, GuestAddress(layout::GENERATION_ID));
    written.map_err(io::Error::other)
}
