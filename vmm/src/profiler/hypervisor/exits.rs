//! The reasons for VM exits, by the numbers of Intel's and AMD's manuals.

use crate::profiler::sample::Exit;

const CPUID: &str = "CPUID";
const PORT_IO: &str = "port I/O";
const FAULT: &str = "second-level fault";
const MMIO: &str = "MMIO";
const MSR_READ: &str = "MSR read";
const MSR_WRITE: &str = "MSR write";
const HALT: &str = "halt";
const INTERRUPT: &str = "host interrupt";
const EXCEPTION_OR_NMI: &str = "exception or NMI";
const NMI: &str = "NMI";

/// Each with VMX's basic exit reasons, and SVM's exit codes.
const REASONS: [(&str, &[u16], &[u32]); 25] = [
    (CPUID, &[10], &[0x72]),
    (PORT_IO, &[30], &[0x7b]),
    // On AMD, that includes MMIO.
    (FAULT, &[48], &[0x400]),
    (MMIO, &[49], &[]),
    (MSR_READ, &[31, 84], &[]),
    (MSR_WRITE, &[32, 85], &[]),
    ("MSR access", &[], &[0x7c]),
    (HALT, &[12], &[0x78, 0xa6]),
    (INTERRUPT, &[1], &[0x60]),
    (EXCEPTION_OR_NMI, &[0], &[]),
    (NMI, &[], &[0x61]),
    ("interrupt window", &[7], &[0x64]),
    ("NMI window", &[8], &[0x74]),
    ("APIC", &[43, 44, 45, 56], &[0x401, 0x402]),
    ("timer", &[52], &[]),
    ("spin loop", &[40], &[0x77]),
    ("hypercall", &[18], &[0x81]),
    ("RDPMC", &[15], &[0x6f]),
    ("RDTSC", &[16, 51], &[0x6e, 0x87]),
    ("MWAIT", &[36, 39], &[0x8a, 0x8b]),
    (
        "control register",
        &[28],
        &[0x00, 0x03, 0x04, 0x08, 0x10, 0x13, 0x14, 0x18, 0x65],
    ),
    (
        "debug register",
        &[29],
        &[
            0x20, 0x21, 0x22, 0x23, 0x26, 0x27, 0x30, 0x31, 0x32, 0x33, 0x36, 0x37,
        ],
    ),
    ("XSETBV", &[55], &[0x8d]),
    ("cache flush", &[13, 54], &[0x76, 0x89]),
    ("dirty log", &[62], &[]),
];

/// The functions in which KVM does nothing but handle one of them.
const HANDLERS: [(&str, &[&str]); 7] = [
    (CPUID, &["kvm_emulate_cpuid"]),
    (PORT_IO, &["handle_io", "io_interception"]),
    (FAULT, &["handle_ept_violation", "npf_interception"]),
    (MMIO, &["handle_ept_misconfig"]),
    (MSR_READ, &["kvm_emulate_rdmsr"]),
    (MSR_WRITE, &["kvm_emulate_wrmsr"]),
    (HALT, &["kvm_emulate_halt", "kvm_vcpu_halt"]),
];

impl Exit {
    pub fn reason(self) -> String {
        match (self.known_reason(), self) {
            (Some(reason), _) => reason.into(),
            (None, Self::Svm(0x40..=0x5f)) => "exception".into(),
            (None, Self::Svm(code)) => format!("SVM {code:#x}"),
            (None, Self::Vmx(number)) => format!("VMX {number}"),
        }
    }

    fn known_reason(self) -> Option<&'static str> {
        let found = REASONS.iter().find(|(_, vmx, svm)| match self {
            Self::Vmx(number) => vmx.contains(&number),
            Self::Svm(code) => svm.contains(&code),
        });
        found.map(|it| it.0)
    }

    /// Whether an interrupt of the host's own may have caused it, with no guest instruction run.
    pub fn is_for_the_host(self) -> bool {
        matches!(
            self.known_reason(),
            Some(INTERRUPT | NMI | EXCEPTION_OR_NMI)
        )
    }
}

pub fn handled_by(function: &str) -> Option<&'static str> {
    Some(HANDLERS.iter().find(|it| it.1.contains(&function))?.0)
}
