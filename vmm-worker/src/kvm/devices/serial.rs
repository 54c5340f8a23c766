//! A 16550 serial port whose output goes to the worker's standard output.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;
use vmm_sys_util::eventfd::EventFd;

use crate::error::{Result, Step};

pub struct Serial(vm_superio::Serial<Line, NoEvents, Output>);

#[derive(Serialize, Deserialize)]
pub struct SerialState(#[serde(with = "Registers")] vm_superio::SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "vm_superio::SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Serial {
    pub fn new(line: EventFd, saved: Option<SerialState>) -> Result<Self> {
        let state = saved.map(|saved| saved.0).unwrap_or_default();
        vm_superio::Serial::from_state(&state, Line(line), NoEvents, Output)
            .map(Self)
            .step("restore the serial port")
    }

    pub fn state(&self) -> SerialState {
        SerialState(self.0.state())
    }

    pub fn read(&mut self, register: u16) -> u8 {
        self.0.read(register as u8)
    }

    pub fn write(&mut self, register: u16, value: u8) {
        // Only a line with an interrupt already pending can fail.
        let _ = self.0.write(register as u8, value);
    }
}

struct Line(EventFd);

impl vm_superio::Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// Drops what the gateway is too slow to take, so the guest never waits for it.
struct Output;

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = nix::unistd::write(io::stdout(), bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
