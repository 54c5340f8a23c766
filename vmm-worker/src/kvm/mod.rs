//! The `kvm` worker: a VMM with only what a Linux guest needs.
//!
//! The guest gets vCPUs, memory, KVM's interrupt controllers and clock, a serial port, and ACPI tables
//! that describe them. Its disk, network card and balloon are on virtio-mmio. There is no firmware
//! and no PCI.
//!
//! `host` and `driver` run in the gateway; the rest runs in the jail.

mod acpi;
mod boot;
mod cpuid;
mod devices;
mod driver;
mod host;
mod layout;
mod prefault;
mod protocol;
mod ram;
mod seccomp;
mod state;
mod threads;
mod vcpu;
mod vmm;

pub use devices::fuzzing::drive;
pub use driver::{freed_pages, is_stalled, pause_and_save, prepare, resume, set_balloon, start};
pub use host::{open, platform, probe};
pub use protocol::Config;
#[cfg(test)]
pub use ram::Ram;
pub use vmm::run;
