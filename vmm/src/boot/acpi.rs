//! The ACPI tables: the processors, the devices and the power switch.
//!
//! A kernel that is booted directly gets a hardware-reduced machine. Firmware gets a PC, which every
//! boot loader and installed system knows.

use acpi_tables::facs::FACS;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};
use anyhow::{Result, ensure};
use vm_memory::{Bytes, GuestAddress};

use crate::devices::pc::{acpi_pm, reset, rtc};
use crate::devices::power;
use crate::hv::memory::{GuestRam, layout};

const OEM: [u8; 6] = *b"PMCVM ";
const OEM_TABLE: [u8; 8] = *b"PMCVM   ";
const OEM_REVISION: u32 = 1;
const TABLE_HEADER_SIZE: u32 = 36;
pub const TABLE_ALIGNMENT: u32 = 64;
/// In the FADT's boot architecture flags.
const HAS_ISA_DEVICES: u16 = 1 << 0;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Hardware {
    Reduced,
    Pc,
}

/// The root pointer, and all the tables in one piece.
pub struct Tables {
    pub root: Vec<u8>,
    pub bytes: Vec<u8>,
    /// The offset and the length of each table that points to others, and where in it those
    /// pointers are. Firmware that moves the tables must correct them.
    pub pointing: Vec<(usize, usize, Vec<usize>)>,
}

impl Tables {
    /// For the address `base`. `devices` is the AML that describes them.
    pub fn new(hardware: Hardware, base: u64, vcpus: u8, devices: &[u8]) -> Self {
        let (mut bytes, mut pointing) = (Vec::new(), Vec::new());
        let mut place = |table: &dyn Aml, pointers: &[usize]| {
            let start = bytes.len().next_multiple_of(TABLE_ALIGNMENT as usize);
            bytes.resize(start, 0);
            table.to_aml_bytes(&mut bytes);
            if !pointers.is_empty() {
                pointing.push((start, bytes.len() - start, pointers.into()));
            }
            base + start as u64
        };

        let fixed = FADTBuilder::new(OEM, OEM_TABLE, OEM_REVISION).flag(Flags::ResetRegSup);
        let to_definitions = std::mem::offset_of!(FADTBuilder, x_dsdt);
        let (fixed, off, pointers) = match hardware {
            Hardware::Reduced => (reduced(fixed), power::SLEEP_TYPE_OFF, vec![to_definitions]),
            Hardware::Pc => (
                pc(fixed).firmware_ctrl_64(place(&FACS::new(), &[])),
                acpi_pm::SLEEP_TYPE_OFF,
                vec![
                    to_definitions,
                    std::mem::offset_of!(FADTBuilder, x_firmware_ctrl),
                ],
            ),
        };
        let fixed = fixed
            .dsdt_64(place(&definitions(off, devices), &[]))
            .finalize();
        let mut index = XSDT::new(OEM, OEM_TABLE, OEM_REVISION);
        index.add_entry(place(&fixed, &pointers));
        index.add_entry(place(&interrupt_controllers(hardware, vcpus), &[]));
        let entries = [0, 8].map(|entry| TABLE_HEADER_SIZE as usize + entry);
        let root = encode(&Rsdp::new(OEM, place(&index, &entries)));
        Self {
            root,
            bytes,
            pointing,
        }
    }
}

/// Puts the tables where a kernel looks for them.
pub fn write_tables(ram: &GuestRam, vcpus: u8, devices: &[u8]) -> Result<()> {
    let base = layout::ACPI_TABLES + u64::from(TABLE_ALIGNMENT);
    let Tables { root, bytes, .. } = Tables::new(Hardware::Reduced, base, vcpus, devices);
    ensure!(
        base + bytes.len() as u64 <= layout::RESET_VECTOR,
        "the VM has too many devices to describe"
    );
    ram.write_slice(&bytes, GuestAddress(base))?;
    Ok(ram.write_slice(&root, GuestAddress(layout::ACPI_TABLES))?)
}

fn encode(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}

fn new_table(signature: &[u8; 4], revision: u8) -> Sdt {
    Sdt::new(
        *signature,
        TABLE_HEADER_SIZE,
        revision,
        OEM,
        OEM_TABLE,
        OEM_REVISION,
    )
}

fn definitions(sleep_type_off: u8, devices: &[u8]) -> Sdt {
    let mut table = new_table(b"DSDT", 6);
    let soft_off = aml::Package::new(vec![&sleep_type_off]);
    table.append_slice(&encode(&aml::Name::new("_S5_".into(), &soft_off)));
    table.append_slice(devices);
    table
}

fn port(number: u16) -> GAS {
    GAS::new(
        AddressSpace::SystemIo,
        8,
        0,
        AccessSize::ByteAccess,
        number.into(),
    )
}

fn reduced(table: FADTBuilder) -> FADTBuilder {
    let mut table = table.flag(Flags::HwReducedAcpi);
    table.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    table.reset_reg = port(power::RESET_PORT.into());
    table.reset_value = power::RESET_COMMAND;
    table.sleep_control_reg = port(power::SLEEP_PORT);
    table.sleep_status_reg = port(power::SLEEP_PORT);
    table
}

fn pc(table: FADTBuilder) -> FADTBuilder {
    // The last two say that there is no sleep button, and that the clock cannot wake the machine.
    let flags = [
        Flags::Wbinvd,
        Flags::ProcC1,
        Flags::SlpButton,
        Flags::FixRtc,
    ];
    let mut table = flags.into_iter().fold(table, FADTBuilder::flag);
    let register = |offset| u32::from(acpi_pm::PORTS[0] + offset).into();
    (table.pm1a_evt_blk, table.pm1_evt_len) = (register(acpi_pm::EVENTS), 4);
    (table.pm1a_cnt_blk, table.pm1_cnt_len) = (register(acpi_pm::CONTROL), 2);
    (table.pm_tmr_blk, table.pm_tmr_len) = (register(acpi_pm::TIMER), 4);
    table.sci_int = u16::from(acpi_pm::SCI_IRQ).into();
    table.century = rtc::CENTURY;
    table.iapc_boot_arch = (HAS_ISA_DEVICES | NO_VGA).into();
    table.reset_reg = port(reset::CONTROL_PORT);
    table.reset_value = reset::FULL_RESET;
    table
}

/// KVM wires each of a PC's interrupts to the I/O APIC's pin of the same number, so no override is needed.
fn interrupt_controllers(hardware: Hardware, vcpus: u8) -> Sdt {
    let (mut table, has_8259s) = (new_table(b"APIC", 5), hardware == Hardware::Pc);
    table.append([layout::LOCAL_APIC, has_8259s.into()]);
    for id in 0..vcpus {
        table.append_slice(&encode(&ProcessorLocalApic::new(
            id,
            id,
            EnabledStatus::Enabled,
        )));
    }
    table.append_slice(&encode(&IoApic::new(0, layout::IO_APIC, 0)));
    table
}
