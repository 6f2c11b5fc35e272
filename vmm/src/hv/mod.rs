//! The hypervisor's own objects: KVM's handles, guest memory and guest CPUID.

pub mod cpuid;
pub mod kvm;
pub mod memory;
pub mod rom;
