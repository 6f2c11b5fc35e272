/* A boot sector that waits for a key as a boot loader does, prints it twice and powers off. */
        .code16
        .globl _start
_start: sti
        xor %ah, %ah
        int $0x16
        mov $0x3f8, %dx
        out %al, %dx
        out %al, %dx
        mov $0x604, %dx
        mov $0x2000, %ax
        out %ax, %dx
1:      hlt
        jmp 1b

        .org 510
        .word 0xaa55
