//! What compiled Rust expects of a C library, for the guest programs that have none.
#![allow(unsafe_code, reason = "there is nothing underneath to build on")]

use core::arch::global_asm;
use core::slice;

/// # Safety
/// Both blocks are `count` bytes long.
#[unsafe(no_mangle)]
unsafe extern "C" fn memcmp(left: *const u8, right: *const u8, count: usize) -> i32 {
    // SAFETY: as the caller promises.
    let (left, right) = unsafe {
        (
            slice::from_raw_parts(left, count),
            slice::from_raw_parts(right, count),
        )
    };
    let unlike = left.iter().zip(right).find(|(left, right)| left != right);
    unlike.map_or(0, |(&left, &right)| i32::from(left) - i32::from(right))
}

// In assembly, because the compiler would turn the same loops in Rust into calls to themselves.
global_asm!(
    ".globl memcpy, memmove, memset, bcmp, strlen, rust_eh_personality, _Unwind_Resume",
    "memmove:",
    "    mov rax, rdi",
    "    sub rax, rsi",
    "    cmp rax, rdx",
    "    jae memcpy",
    "    mov rax, rdi",
    "    lea rdi, [rdi + rdx - 1]",
    "    lea rsi, [rsi + rdx - 1]",
    "    mov rcx, rdx",
    "    std",
    "    rep movsb",
    "    cld",
    "    ret",
    "memcpy:",
    "    mov rax, rdi",
    "    mov rcx, rdx",
    "    shr rcx, 3",
    "    rep movsq",
    "    mov ecx, edx",
    "    and ecx, 7",
    "    rep movsb",
    "    ret",
    "memset:",
    "    mov r8, rdi",
    "    mov eax, esi",
    "    mov rcx, rdx",
    "    rep stosb",
    "    mov rax, r8",
    "    ret",
    "bcmp:",
    "    jmp {memcmp}",
    "strlen:",
    "    xor eax, eax",
    "    mov rcx, -1",
    "    repne scasb",
    "    mov rax, -2",
    "    sub rax, rcx",
    "    ret",
    // The precompiled `alloc` names these two, but nothing ever unwinds.
    "rust_eh_personality:",
    "_Unwind_Resume:",
    "    ud2",
    memcmp = sym memcmp,
);
