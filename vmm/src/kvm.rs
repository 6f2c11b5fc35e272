//! Small additions to `kvm-ioctls`.

use anyhow::{Result, anyhow};
use kvm_bindings::{Msrs, kvm_enable_cap, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

pub fn open() -> Result<Kvm> {
    Kvm::new().map_err(|error| {
        let remedy = match error.errno() {
            libc::EACCES | libc::EPERM => "run `sudo usermod -aG kvm $USER`, and log in again",
            _ => {
                "turn on VT-x or AMD-V in the firmware and run `sudo modprobe kvm_intel` or \
                 `kvm_amd`; a VM needs nested virtualisation, and a container `--device /dev/kvm`"
            }
        };
        anyhow!("cannot open /dev/kvm: {error}; {remedy}")
    })
}

pub fn enable(vm: &VmFd, cap: u32, argument: u64) -> Result<()> {
    Ok(vm.enable_cap(&kvm_enable_cap {
        cap,
        args: [argument, 0, 0, 0],
        ..Default::default()
    })?)
}

/// Returns whether KVM accepted the value.
pub fn set_msr(vcpu: &VcpuFd, index: u32, data: u64) -> Result<bool> {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Ok(vcpu.set_msrs(&Msrs::from_entries(&[entry])?)? == 1)
}

/// Completes the MSR exit that the vCPU is stopped at, with a value or else with a fault.
pub fn answer_msr_exit(vcpu: &mut VcpuFd, value: Option<u64>) {
    let exit = &mut vcpu.get_kvm_run().__bindgen_anon_1;
    exit.msr.error = value.is_none().into();
    exit.msr.data = value.unwrap_or(0);
}
