/*
 * A whole program whose counts are known: 20,000,004 instructions in user mode, of which
 * 10,000,000 are the loop's branches. Some processors count the system call as one more branch.
 */
    .globl _start
    .type _start, @function
_start:
    mov $10000000, %ecx
1:  dec %ecx
    jnz 1b
    mov $60, %eax /* exit */
    xor %edi, %edi
    syscall
    .size _start, . - _start

    .section .note.GNU-stack, "", @progbits
