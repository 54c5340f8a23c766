//! Where things are in the guest's physical address space, port space and interrupt lines.

pub const START_INFO: u64 = 0x6000;
pub const MODULE_LIST: u64 = 0x6100;
pub const MEMORY_MAP: u64 = 0x7000;
pub const KERNEL_ARGUMENTS: u64 = 0x2_0000;
/// From here to `HIGH_MEMORY`, where a PC has its firmware, the guest allocates nothing.
pub const RESERVED: u64 = 0x9_f000;
pub const GENERATION_ID: u64 = 0xd_f000;
pub const ACPI_TABLES: u64 = 0xe_0000;
pub const HIGH_MEMORY: u64 = 0x10_0000;

/// Devices lie in this hole. Memory that would fall into it continues at its end.
pub const HOLE: std::ops::Range<u64> = 0xc000_0000..0x1_0000_0000;
pub const VIRTIO: u64 = 0xd000_0000;
pub const VIRTIO_SIZE: u64 = 0x1000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel CPUs.
pub const KVM_TSS: usize = 0xfffb_d000;

pub const SERIAL_PORTS: std::ops::Range<u16> = 0x3f8..0x400;
pub const SLEEP_PORT: u16 = 0x600;
pub const RESET_PORT: u16 = 0x601;

pub const SERIAL_IRQ: u32 = 4;
pub const GENERATION_IRQ: u32 = 16;
/// The disk's line, the network card's and the balloon's.
pub const VIRTIO_IRQS: [u32; 3] = [17, 18, 19];

pub fn virtio_address(device: usize) -> u64 {
    VIRTIO + device as u64 * VIRTIO_SIZE
}
