/*
 * Calls outer, middle and inner, again and again. A round has 100 instructions, of which only one
 * in `inner` has a memory operand, and the sixtieth is at `sixtieth`. Forty come before the first
 * round, so every hundredth instruction of the program is that one.
 */
        .macro function name
        .globl \name
        .type \name, @function
\name:
        .endm

        function _start
        .fill 39, 1, 0x90
        mov $60000, %ecx
1:      call outer
        dec %ecx
        jnz 1b
        mov $60, %eax           /* exit */
        xor %edi, %edi
        syscall

        function outer
        call middle
        ret

        function middle
        call inner
        ret

        function inner
        .fill 20, 1, 0x90
        function the_load
        mov (%rsp), %rax
        function following
        .fill 35, 1, 0x90
        function sixtieth
        nop
        function the_rest
        .fill 35, 1, 0x90
        ret

        .section .note.GNU-stack, "", @progbits
