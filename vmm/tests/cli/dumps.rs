//! Small CPUID dumps, in the form of `cpuid -r`.

use crate::Desk;

const AVX2: u32 = 1 << 5;
const AVX512F: u32 = 1 << 16;

fn dump(leaves: &[(u32, [u32; 4])]) -> String {
    let line = |(leaf, [a, b, c, d]): &(u32, [u32; 4])| {
        format!("   {leaf:#010x} 0x00: eax={a:#010x} ebx={b:#010x} ecx={c:#010x} edx={d:#010x}\n")
    };
    format!("CPU 0:\n{}", String::from_iter(leaves.iter().map(line)))
}

pub fn intel(signature: u32, general: u32, leaf_7: u32) -> String {
    dump(&[
        (0, [0xA, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        (1, [signature, 0, 0, 1]),
        (7, [0, leaf_7, 0, 0]),
        (0xA, [0x0730_0003 | general << 8, 0, 0, 3]),
        (0x8000_0000, [0x8000_0001, 0, 0, 0]),
        (0x8000_0001, [0, 0, 0, 1 << 29]),
    ])
}

fn amd(signature: u32, highest_extended: u32) -> String {
    dump(&[
        (0, [7, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (1, [signature, 0, 0, 1]),
        (7, [0, AVX2, 0, 0]),
        (0x8000_0000, [highest_extended, 0, 0, 0]),
        (0x8000_0001, [0, 0, 1 << 23, 1 << 29]),
        (0x8000_0007, [0; 4]),
        (0x8000_0008, [0; 4]),
        (0x8000_0021, [0; 4]),
    ])
}

/// A desk with a dump of each of several hosts.
pub fn fleet() -> Desk {
    let desk = Desk::new();
    desk.write("core2", intel(0x10676, 2, 0));
    desk.write("sandy4", intel(0x206A7, 4, 0));
    desk.write("sandy8", intel(0x206A7, 8, 0));
    desk.write("haswell", intel(0x306F2, 4, AVX2));
    desk.write("icelake", intel(0x606A6, 8, AVX2 | AVX512F));
    desk.write("future", intel(0xF06E0, 8, AVX2));
    desk.write("zen2", amd(0x0083_0F10, 0x8000_0020));
    desk.write("zen3", amd(0x00A0_0F11, 0x8000_0021));
    desk.write("zen4-partial", amd(0x00A7_0F52, 0x8000_0028));
    desk
}
