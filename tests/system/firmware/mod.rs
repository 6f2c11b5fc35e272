//! VMs that boot through SeaBIOS or OVMF.

mod boot_sector;
mod debian;
