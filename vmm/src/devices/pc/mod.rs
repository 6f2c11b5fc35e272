//! The devices of a PC that firmware, boot loaders and installed systems expect. A kernel that is
//! booted directly gets none of them.

pub mod acpi_pm;
pub mod flash;
pub mod fw_cfg;
pub mod pvpanic;
pub mod reset;
pub mod rtc;
