//! The least that a VMM does to give a guest counters: `cargo run --example minimal_vmm`.
//!
//! The guest counts its own instructions across a loop, through Intel's registers on any host. It
//! reads the counter with RDMSR, and asks for no interrupt, so this VMM has no APIC and no RDPMC trap.
#![allow(unsafe_code, reason = "KVM takes guest memory by its raw address")]

use std::arch::x86_64::__cpuid_count;
use std::error::Error;
use std::num::NonZeroU32;

use kvm_bindings::{
    CpuId, KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER, kvm_cpuid_entry2,
    kvm_enable_cap, kvm_regs, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vmm_sys_util::signal::register_signal_handler;
use vpmc::{Access, COUNTER_MSRS, Cpuid, Host, Model, Plan, Settings, VirtualPmu};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: u64 = 1_000_000;
/// The loop's two for each round, the WRMSR that starts the counter, and the MOV before the RDMSR.
const INSTRUCTIONS: u64 = 2 * ROUNDS + 2;

/// Real-mode code, which starts with the number of rounds in EBX and ends with the count in EAX.
const GUEST: [&[u8]; 9] = [
    b"\x66\xb9\x86\x01\0\0", // mov ecx, IA32_PERFEVTSEL0
    b"\x66\xb8\xc0\0\x43\0", // mov eax, instructions retired, in every ring, enabled
    b"\x66\x31\xd2",         // xor edx, edx
    b"\x0f\x30",             // wrmsr
    b"\x66\x4b",             // dec ebx
    b"\x75\xfc",             // jnz, to the dec
    b"\x66\xb9\xc1\0\0\0",   // mov ecx, IA32_PMC0
    b"\x0f\x32",             // rdmsr
    b"\xf4",                 // hlt
];

#[repr(align(4096))]
struct Page([u8; 4096]);

fn main() -> Result<()> {
    let plan = plan()?;
    let vm = Kvm::new()?.create_vm()?;
    pass_counter_msrs_to_us(&vm)?;
    let mut vcpu = load_guest(&vm)?;
    announce_counters(&vcpu, &plan)?;

    // The signal only has to interrupt KVM_RUN.
    extern "C" fn ignore(_: i32, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    register_signal_handler(libc::SIGUSR1, ignore)?;
    let tsc_khz = NonZeroU32::try_from(vcpu.get_tsc_khz()?)?;
    run(&mut vcpu, VirtualPmu::new(&plan, libc::SIGUSR1, tsc_khz)?)?;

    println!("counted={} expected={INSTRUCTIONS}", vcpu.get_regs()?.rax);
    Ok(())
}

/// Decides what the guest gets, from this CPU and the counters that are free on it.
fn plan() -> Result<Plan> {
    let cpuid = Cpuid::capture(0, |leaf, subleaf| {
        #[allow(unused_unsafe, reason = "older compilers declare it unsafe")]
        // SAFETY: every x86-64 processor has the instruction.
        let found = unsafe { __cpuid_count(leaf, subleaf) };
        [found.eax, found.ebx, found.ecx, found.edx]
    });
    // On a hybrid processor, run this under `taskset`, so that it stays on one type of core.
    let mut host = Host::from_cpuid(&[cpuid], None)?;
    host.pmus[0].probe(host.identity.vendor)?;

    let mut settings = Settings::default();
    settings.model = Model::Intel;
    Ok(host.plan(Some(&settings))?)
}

fn pass_counter_msrs_to_us(vm: &VmFd) -> Result<()> {
    vm.enable_cap(&kvm_enable_cap {
        cap: KVM_CAP_X86_USER_SPACE_MSR,
        args: [KVM_MSR_EXIT_REASON_FILTER.into(), 0, 0, 0],
        ..Default::default()
    })?;
    // KVM passes on each access whose bit is clear.
    let all_clear = [0; 8];
    let ranges = COUNTER_MSRS.iter().map(|msrs| MsrFilterRange {
        flags: MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
        base: msrs.start,
        msr_count: msrs.end - msrs.start,
        bitmap: &all_clear,
    });
    Ok(vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &Vec::from_iter(ranges))?)
}

/// A real VMM ORs these bits into the CPUID that it already has.
fn announce_counters(vcpu: &VcpuFd, plan: &Plan) -> Result<()> {
    let leaves = plan.counter_cpuid().into_iter();
    let entries = leaves.map(|(function, [eax, ebx, ecx, edx])| kvm_cpuid_entry2 {
        function,
        eax,
        ebx,
        ecx,
        edx,
        ..Default::default()
    });
    Ok(vcpu.set_cpuid2(&CpuId::from_entries(&Vec::from_iter(entries))?)?)
}

fn run(vcpu: &mut VcpuFd, mut pmu: VirtualPmu) -> Result<()> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::X86Rdmsr(exit)) => match pmu.read_msr(exit.index) {
                Access::Done(value) => *exit.data = value,
                Access::Fault | Access::NotMine => *exit.error = 1,
            },
            Ok(VcpuExit::X86Wrmsr(exit)) => {
                *exit.error = (pmu.write_msr(exit.index, exit.data) != Access::Done(())).into();
            }
            Ok(VcpuExit::Hlt) => return Ok(()),
            Ok(exit) => return Err(format!("unexpected exit: {exit:?}").into()),
            Err(error) if error.errno() == libc::EINTR => pmu.wake(),
            Err(error) => return Err(error.into()),
        }
        pmu.deliver_interrupt(|| Err("the guest wants an interrupt, and has no APIC"))?;
        while let Some(incident) = pmu.take_incident() {
            eprintln!("warning: {incident}");
        }
    }
}

/// Nothing here concerns counters.
fn load_guest(vm: &VmFd) -> Result<VcpuFd> {
    let (Page(memory), code) = (Box::leak(Box::new(Page([0; 4096]))), GUEST.concat());
    memory[..code.len()].copy_from_slice(&code);
    let region = kvm_userspace_memory_region {
        memory_size: memory.len() as u64,
        userspace_addr: memory.as_mut_ptr().expose_provenance() as u64,
        ..Default::default()
    };
    // SAFETY: the page is never freed, and only the guest uses it from here on.
    unsafe { vm.set_user_memory_region(region) }?;
    vm.set_tss_address(0xfffb_d000)?;

    let vcpu = vm.create_vcpu(0)?;
    let mut special = vcpu.get_sregs()?;
    (special.cs.selector, special.cs.base) = (0, 0);
    vcpu.set_sregs(&special)?;
    vcpu.set_regs(&kvm_regs {
        rbx: ROUNDS,
        rflags: 2,
        ..Default::default()
    })?;
    Ok(vcpu)
}
