//! The ACPI tables: the CPUs, the devices, and how to power off and reset.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{self, EnabledStatus, LocalInterruptController, MADT};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use super::layout;

const OEM: [u8; 6] = *b"POSTRN";
const TABLE_ID: [u8; 8] = *b"POSTERN ";
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;
const SOFT_OFF: u8 = 5;
const STATUS_CHANGED: u8 = 0x80;
const GENERATION_DEVICE: &str = "\\_SB_.VGEN";

/// The bytes that belong at `layout::ACPI_TABLES`, and the address of the root pointer among them.
pub fn tables(cpus: u32) -> (Vec<u8>, u64) {
    let mut bytes = Vec::new();
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let mut fadt = FADTBuilder::new(OEM, TABLE_ID, 1)
        .dsdt_64(place(&dsdt(cpus)))
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = 1;

    let local_apic = LocalInterruptController::Address(layout::LOCAL_APIC);
    let mut madt = MADT::new(OEM, TABLE_ID, 1, local_apic);
    madt.add_structure(madt::IoApic::new(0, layout::IO_APIC, 0));
    for id in 0..cpus as u8 {
        madt.add_structure(madt::ProcessorLocalApic::new(
            id,
            id,
            EnabledStatus::Enabled,
        ));
    }

    let mut xsdt = XSDT::new(OEM, TABLE_ID, 1);
    xsdt.add_entry(place(&fadt.finalize()));
    xsdt.add_entry(place(&madt));
    let xsdt = place(&xsdt);
    let root = place(&Rsdp::new(OEM, xsdt));
    (bytes, root)
}

fn dsdt(cpus: u32) -> Sdt {
    let mut code = Vec::new();
    let mut device = |path: &str, id: &'static str, number: u32, rest: &[&dyn Aml]| {
        let (id, number) = (name("_HID", &id), name("_UID", &number));
        let children = [&[&id as &dyn Aml, &number], rest].concat();
        aml::Device::new(path.into(), children).to_aml_bytes(&mut code);
    };

    for id in 0..cpus {
        device(&format!("\\_SB_.C{id:03}"), "ACPI0007", id, &[]);
    }
    let serial = layout::SERIAL_PORTS;
    let ports = aml::IO::new(serial.start, serial.start, 1, serial.len() as u8);
    let serial = resources(vec![&ports, &interrupt(layout::SERIAL_IRQ)]);
    device("\\_SB_.COM1", "PNP0501", 0, &[&serial]);

    for (number, irq) in layout::VIRTIO_IRQS.into_iter().enumerate() {
        let address = layout::virtio_address(number) as u32;
        let registers = aml::Memory32Fixed::new(true, address, layout::VIRTIO_SIZE as u32);
        let virtio = resources(vec![&registers, &interrupt(irq)]);
        let path = format!("\\_SB_.VIO{number}");
        device(&path, "LNRO0005", number as u32, &[&virtio]);
    }

    // When the generation ID changes, Linux reseeds its random number generator.
    let address = aml::Package::new(vec![&(layout::GENERATION_ID as u32), &aml::ZERO]);
    let (class, address) = (name("_CID", &"VM_Gen_Counter"), name("ADDR", &address));
    device(GENERATION_DEVICE, "VMGENCTR", 0, &[&class, &address]);
    let target = aml::Path::new(GENERATION_DEVICE);
    let notify = aml::Notify::new(&target, &STATUS_CHANGED);
    let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    let line = resources(vec![&interrupt(layout::GENERATION_IRQ)]);
    device("\\_SB_.GED_", "ACPI0013", 0, &[&line, &on_event]);

    name("_S5_", &aml::Package::new(vec![&SOFT_OFF, &aml::ZERO])).to_aml_bytes(&mut code);

    let mut table = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE_ID, 1);
    table.append_slice(&code);
    table
}

fn name(name: &str, value: &dyn Aml) -> aml::Name {
    aml::Name::new(name.into(), value)
}

fn resources(resources: Vec<&dyn Aml>) -> aml::Name {
    name("_CRS", &aml::ResourceTemplate::new(resources))
}

/// Edge-triggered, active high and not shared.
fn interrupt(line: u32) -> aml::Interrupt {
    aml::Interrupt::new(true, true, false, false, line)
}

fn port(port: u16) -> GAS {
    let (space, access) = (AddressSpace::SystemIo, AccessSize::ByteAccess);
    GAS::new(space, 8, 0, access, port.into())
}
