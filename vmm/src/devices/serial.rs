//! The first serial port, with input that waits until the guest is listening.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};

use acpi_tables::{Aml, aml};
use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use vm_superio::Trigger;
use vm_superio::serial::{Error, NoEvents, Serial, SerialState};
use vmm_sys_util::eventfd::EventFd;

use super::{Device, DeviceState, Stateful, wrong_device};
use crate::base::{ExitHandle, ExitReason};

pub const PORT: u16 = 0x3f8;
pub const PORT_COUNT: u8 = 8;
pub const IRQ: u32 = 4;

const INTERRUPT_ENABLE: u8 = 1;
const LINE_CONTROL: u8 = 3;
const MODEM_CONTROL: u8 = 4;
const DATA_READY_INTERRUPT: u8 = 1 << 0;
const DIVISOR_LATCH: u8 = 1 << 7;
const REQUEST_TO_SEND: u8 = 1 << 1;
const LOOPBACK: u8 = 1 << 4;

struct Irq(EventFd);

impl Trigger for Irq {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

pub struct SerialPort {
    uart: Serial<Irq, NoEvents, Box<dyn Write + Send>>,
    backlog: VecDeque<u8>,
    /// Signalled when the guest has taken the whole backlog.
    drained: EventFd,
    held: bool,
    /// Whether input also goes to a guest that only polls for it.
    serves_pollers: bool,
    /// For telling a silent console.
    writes: u64,
    exit: ExitHandle,
}

#[derive(Deserialize, Serialize)]
pub struct State {
    #[serde(with = "Uart")]
    uart: SerialState,
    /// Input that the guest has yet to be offered.
    backlog: VecDeque<u8>,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "SerialState")]
struct Uart {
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

impl SerialPort {
    pub fn new(irq: EventFd, output: Box<dyn Write + Send>, exit: ExitHandle) -> io::Result<Self> {
        Ok(Self {
            uart: Serial::new(Irq(irq), output),
            backlog: VecDeque::new(),
            drained: EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?,
            held: false,
            serves_pollers: false,
            writes: 0,
            exit,
        })
    }

    /// Without a legacy interrupt controller, Linux learns the port's interrupt only from ACPI.
    pub fn describe(table: &mut Vec<u8>) {
        let ports = aml::IO::new(PORT, PORT, 1, PORT_COUNT);
        let interrupt = aml::Interrupt::new(true, true, false, false, IRQ);
        let resources = aml::ResourceTemplate::new(vec![&interrupt, &ports]);
        aml::Device::new(
            "_SB_.COM1".into(),
            vec![
                &aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0501")),
                &aml::Name::new("_CRS".into(), &resources),
            ],
        )
        .to_aml_bytes(table);
    }

    pub fn drained_event(&self) -> io::Result<EventFd> {
        self.drained.try_clone()
    }

    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    pub fn send_to_guest(&mut self, bytes: &[u8]) {
        self.backlog.extend(bytes);
        self.feed();
    }

    /// Firmware and boot loaders poll. That suits keys which a person types for them, but they would
    /// also swallow what a script has queued for the system.
    pub fn serve_pollers(&mut self) {
        self.serves_pollers = true;
    }

    /// A number that changes whenever the guest writes to the port, or `None` while it is paused.
    pub fn activity(&self) -> Option<u64> {
        (!self.held).then_some(self.writes)
    }

    /// Linux empties the receiver while it sets the port up, and raises RTS only afterwards.
    pub fn guest_is_listening(&mut self) -> bool {
        self.uart.read(LINE_CONTROL) & DIVISOR_LATCH == 0
            && self.uart.read(INTERRUPT_ENABLE) & DATA_READY_INTERRUPT != 0
            && self.uart.read(MODEM_CONTROL) & (REQUEST_TO_SEND | LOOPBACK) == REQUEST_TO_SEND
    }

    fn load(&mut self, state: &SerialState) -> Result<()> {
        let irq = Irq(self.uart.interrupt_evt().0.try_clone()?);
        let output = std::mem::replace(self.uart.writer_mut(), Box::new(io::sink()));
        self.uart = Serial::from_state(state, irq, NoEvents, output)
            .map_err(|error| anyhow!("the serial port's state is impossible: {error:?}"))?;
        Ok(())
    }

    fn feed(&mut self) {
        if self.backlog.is_empty()
            || self.held
            || !(self.serves_pollers || self.guest_is_listening())
        {
            return;
        }
        // The only failure is a full receiver, and the guest's next read brings us back here.
        if let Ok(taken) = self.uart.enqueue_raw_bytes(self.backlog.as_slices().0) {
            self.backlog.drain(..taken);
        }
        if self.backlog.is_empty() {
            let _ = self.drained.write(1);
        }
    }
}

impl Stateful for SerialPort {
    fn hold(&mut self, held: bool) {
        self.held = held;
        self.feed();
    }

    fn save(&self) -> DeviceState {
        DeviceState::Serial(State {
            uart: self.uart.state(),
            backlog: self.backlog.clone(),
        })
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        let DeviceState::Serial(State { uart, mut backlog }) = state else {
            return Err(wrong_device());
        };
        self.load(&uart)?;
        backlog.append(&mut self.backlog);
        (self.backlog, self.held) = (backlog, true);
        Ok(())
    }

    fn reset(&mut self) {
        if let Err(error) = self.load(&SerialState::default()) {
            self.exit.finish(Err(error));
        }
    }
}

impl Device for SerialPort {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        for byte in data {
            *byte = self.uart.read(offset.to_le_bytes()[0]);
        }
        self.feed();
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        self.writes = self.writes.wrapping_add(1);
        for &byte in data {
            if let Err(Error::IOError(error)) = self.uart.write(offset.to_le_bytes()[0], byte) {
                self.exit.finish(match error.kind() {
                    ErrorKind::BrokenPipe => Ok(ExitReason::Signalled(libc::SIGPIPE)),
                    _ => Err(anyhow!("cannot write the guest's console output: {error}")),
                });
            }
        }
        self.feed();
    }
}
