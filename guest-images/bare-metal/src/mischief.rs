//! What a hostile guest does, at random but repeatably.

use core::sync::atomic::{AtomicU64, Ordering};

use crate::cpu;

static STATE: AtomicU64 = AtomicU64::new(0);

pub fn seed(seed: u64) {
    STATE.store(seed, Ordering::Relaxed);
}

/// A Weyl sequence, with each step's halves multiplied into each other.
fn random() -> u64 {
    let state = STATE.fetch_add(0x9e37_79b9_7f4a_7c15, Ordering::Relaxed);
    let mixed = (state ^ state >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) ^ mixed >> 29
}

fn one_of(choices: &[u64]) -> u64 {
    choices[(random() >> 48) as usize % choices.len()]
}

/// Reads or writes one of `count` MSRs, or runs RDPMC.
pub fn scramble(first: u64, count: u64) {
    let msr = first.wrapping_add(random() % count.max(1));
    // Wholly random values would nearly all fault, or set nothing going.
    let (any, few_bits) = (random(), random() & random() & random());
    let near_wrap = (1 << 48) - 1 - any % 256;
    let enabled = 0x40_0000 | any & 0x13_0000 | one_of(&[0x3c, 0x76, 0xc0, 0xc2, 0xc4, any & 0xff]);
    let value = one_of(&[any, any >> 32, few_bits, any % 16, near_wrap, enabled, 0]);
    let operand = one_of(&[0, 0, 1 << 30, any]) ^ (random() % 8);
    match random() % 8 {
        0 => cpu::attempt(cpu::do_rdpmc, false, operand, 0),
        1 => cpu::attempt(cpu::do_user_rdpmc, true, operand, 0),
        2 | 3 => cpu::attempt(cpu::do_rdmsr, false, msr, 0),
        _ => cpu::attempt(cpu::do_wrmsr, false, msr, value),
    };
}

/// Enters the fault handler with a frame that no fault made. Each word may be right or junk.
pub fn forge() {
    static mut STACK: [u64; 64] = [0; 64];
    let address = |snippet: cpu::Snippet| (snippet as *const ()).addr() as u64;
    let frame = (&raw mut STACK).cast::<u64>().wrapping_add(32);
    let or_junk = |right: u64| one_of(&[right, right, right, right, random(), random() % 64]);
    let in_ring_3 = random().is_multiple_of(2);
    let words = [
        0,
        one_of(&[address(cpu::do_forged_rdpmc), (1 << 32) - 1, u64::MAX]),
        if in_ring_3 { 0x23 } else { 0x08 },
        0x202,
        frame.addr() as u64,
        if in_ring_3 { 0x1b } else { 0x10 },
    ];
    // SAFETY: the frame lies within `STACK`, which nothing else uses.
    unsafe { frame.cast::<[u64; 6]>().write_volatile(words.map(or_junk)) };
    let stack = or_junk(frame.addr() as u64);
    cpu::attempt(cpu::do_forge, false, random() % 8, stack);
    // SAFETY: this puts back the direction flag that compiled code expects.
    unsafe { core::arch::asm!("cld") };
}

/// Overwrites one word, or flips one bit, in a table through which the VMM finds the trap.
pub fn vandalise() {
    let words = cpu::table_words();
    let word = words[(random() >> 48) as usize % words.len()];
    // SAFETY: none is meant. The guest may crash, and the VMM must not.
    unsafe {
        let flipped = word.read_volatile() ^ 1 << (random() % 64);
        word.write_volatile(one_of(&[flipped, flipped, flipped, random()]));
    }
}
