//! The one place where devices join a machine. Each gets its address, its interrupt, its
//! description in ACPI and its place in a saved state.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, ensure};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use vm_memory::{GuestMemory, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

use super::{Devices, Platform};
use crate::base::{ExitHandle, shared};
use crate::boot::firmware::{Firmware, handover};
use crate::devices::chipset::IrqPin;
use crate::devices::console::Tail;
use crate::devices::pc::acpi_pm::{self, AcpiPm};
use crate::devices::pc::flash::Flash;
use crate::devices::pc::fw_cfg::{self, FwCfg};
use crate::devices::pc::pvpanic;
use crate::devices::pc::reset::ResetLine;
use crate::devices::pc::rtc::{self, Rtc};
use crate::devices::power::{EventButton, PowerButton};
use crate::devices::serial::{self, SerialPort};
use crate::devices::virtio::mmio::{self, Mmio};
use crate::devices::virtio::{self, Transport};
use crate::devices::{Bus, Stateful, pci, power, test_bench};
use crate::hv::memory::{self, GuestRam, layout};
use crate::hv::rom::Rom;

/// The I/O APIC's pins after the serial port's, which devices on MMIO take.
const IRQS: Range<u32> = 5..24;
pub const MOST_VIRTIO_DEVICES: usize = (IRQS.end - IRQS.start) as usize;
/// KVM's memory slots, after the two that RAM may take.
const CODE_SLOT: u32 = 2;
const VARIABLES_SLOT: u32 = 3;

pub struct Wiring {
    pub ports: Bus,
    pub mmio: Bus,
    pub serial: Arc<Mutex<SerialPort>>,
    pub console_tail: Tail,
    pub power_button: Arc<Mutex<dyn PowerButton>>,
    pub virtio_devices: usize,
    /// What ACPI says of the devices.
    pub aml: Vec<u8>,
    /// In the order of a saved state, which snapshots rely on. The buses own them.
    pub stateful: Vec<Weak<Mutex<dyn Stateful>>>,
    /// A PC's.
    pub clock: Option<Arc<Mutex<Rtc>>>,
    pub firmware: Option<Rom>,
}

/// What the devices are wired to.
pub struct Parts<'a> {
    pub vm: &'a Arc<VmFd>,
    pub ram: &'a GuestRam,
    pub vcpus: u8,
    pub exit: &'a ExitHandle,
    pub reset: &'a ResetLine,
}

impl Wiring {
    pub fn new(devices: Devices, parts: &Parts) -> Result<Self> {
        let virtio_devices = devices.virtio.len();
        ensure!(
            virtio_devices <= MOST_VIRTIO_DEVICES,
            "the VM has {virtio_devices} virtio devices, and there is room for \
             {MOST_VIRTIO_DEVICES}. Each disk, each --rw and the network take one, and a command up to four; \
             give --rw a common parent, or use fewer disks."
        );
        let irq = EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?;
        parts.vm.register_irqfd(&irq, serial::IRQ)?;
        let console_tail = Tail::default();
        let console = Box::new(console_tail.behind(devices.console));
        let mut wiring = Self {
            ports: Bus::default(),
            mmio: Bus::default(),
            serial: shared(SerialPort::new(irq, console, parts.exit.clone())?),
            console_tail,
            power_button: shared(EventButton(IrqPin::new(parts.vm.clone(), EventButton::IRQ))),
            virtio_devices,
            aml: Vec::new(),
            stateful: Vec::new(),
            clock: None,
            firmware: None,
        };
        match devices.platform {
            Platform::Minimal {
                transport,
                test_bench,
            } => {
                power::attach(&mut wiring.ports, parts.ram, parts.exit)?;
                EventButton::describe(&mut wiring.aml);
                match transport {
                    Transport::Mmio => wiring.add_mmio(devices.virtio, parts)?,
                    Transport::Pci => wiring.add_pci(devices.virtio, false, parts)?,
                }
                wiring.add_serial_port();
                if test_bench {
                    let ram_size = parts.ram.iter().map(GuestMemoryRegion::len).sum();
                    let bench =
                        test_bench::attach(&mut wiring.ports, ram_size, parts.vcpus, parts.exit);
                    wiring.keep_state_of(bench);
                }
            }
            Platform::Pc(firmware) => {
                parts.reset.attach(&mut wiring.ports);
                wiring.add_pci(devices.virtio, true, parts)?;
                wiring.add_serial_port();
                wiring.add_pc_devices(parts)?;
                wiring.add_firmware(firmware, parts)?;
            }
        }
        Ok(wiring)
    }

    fn keep_state_of(&mut self, device: Arc<Mutex<dyn Stateful>>) {
        self.stateful.push(Arc::downgrade(&device));
    }

    fn add_mmio(&mut self, devices: Vec<Box<dyn virtio::Device>>, parts: &Parts) -> Result<()> {
        for ((number, irq), device) in (0..).zip(IRQS).zip(devices) {
            let address = layout::VIRTIO + number * mmio::WINDOW_SIZE;
            let device = Mmio::new(device, parts.ram.clone())?;
            device.worker.spawn(parts.exit.clone())?;
            let doorbell = IoEventAddress::Mmio((address + mmio::DOORBELL).into());
            (parts.vm).register_ioevent(device.worker.doorbell(), &doorbell, NoDatamatch)?;
            (parts.vm).register_irqfd(&device.worker.interrupts().event, irq)?;
            let device = shared(device);
            self.mmio
                .attach(address, mmio::WINDOW_SIZE.into(), device.clone());
            Mmio::describe(number, address, irq, &mut self.aml);
            self.keep_state_of(device);
        }
        Ok(())
    }

    fn add_pci(
        &mut self,
        devices: Vec<Box<dyn virtio::Device>>,
        is_pc: bool,
        parts: &Parts,
    ) -> Result<()> {
        let (line, mut functions) = (
            IrqPin::new(parts.vm.clone(), pci::IRQ),
            Vec::<pci::SharedFunction>::new(),
        );
        for (number, device) in (0..).zip(devices) {
            let address = layout::VIRTIO + number * virtio::pci::WINDOW_SIZE;
            let device = virtio::pci::Pci::new(
                device,
                parts.ram.clone(),
                address,
                parts.vm.clone(),
                line.share(),
            )?;
            device.worker.spawn(parts.exit.clone())?;
            let device = shared(device);
            functions.push(device.clone());
            self.keep_state_of(device);
        }
        let (root, low_end) = (pci::Root::new(functions, is_pc), memory::low_end(parts.ram));
        let root = root.attach(&mut self.ports, &mut self.mmio, low_end, &mut self.aml)?;
        self.keep_state_of(root);
        Ok(())
    }

    fn add_serial_port(&mut self) {
        self.ports
            .attach(serial::PORT, serial::PORT_COUNT.into(), self.serial.clone());
        SerialPort::describe(&mut self.aml);
        self.keep_state_of(self.serial.clone());
    }

    fn add_pc_devices(&mut self, parts: &Parts) -> Result<()> {
        let sci = IrqPin::new(parts.vm.clone(), acpi_pm::SCI_IRQ.into());
        let power = shared(AcpiPm::new(sci, parts.exit.clone()));
        self.power_button = power.clone();
        for port in acpi_pm::PORTS {
            self.ports
                .attach(port, acpi_pm::PORT_COUNT.into(), power.clone());
        }
        self.keep_state_of(power);

        let pin = IrqPin::new(parts.vm.clone(), rtc::IRQ);
        let clock = shared(Rtc::new(pin, &handover::cmos(parts.ram))?);
        self.ports
            .attach(rtc::PORT, rtc::PORT_COUNT.into(), clock.clone());
        Rtc::describe(&mut self.aml);
        self.keep_state_of(clock.clone());
        self.clock = Some(clock);

        pvpanic::attach(&mut self.ports, parts.exit, &mut self.aml);
        Ok(())
    }

    /// It comes last, because it is handed the description of all the rest.
    fn add_firmware(&mut self, firmware: Firmware, parts: &Parts) -> Result<()> {
        let files = handover::files(parts.ram, parts.vcpus, &self.aml)?;
        let config = shared(FwCfg::new(parts.vcpus, files)?);
        self.ports
            .attach(fw_cfg::PORT, fw_cfg::PORT_COUNT.into(), config.clone());
        self.keep_state_of(config);

        let code = firmware.address();
        self.firmware = Some(Rom::new(parts.vm.clone(), CODE_SLOT, code, &firmware.code)?);
        if let Some(variables) = firmware.variables {
            let size = variables.contents.len() as u64;
            let view = Rom::new(
                parts.vm.clone(),
                VARIABLES_SLOT,
                code - size,
                &variables.contents,
            )?;
            let flash = shared(Flash::new(variables.contents, view, variables.file));
            self.mmio.attach(code - size, size, flash.clone());
            self.keep_state_of(flash);
        }
        Ok(())
    }
}
