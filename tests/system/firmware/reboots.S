/*
 * A boot sector that restarts the machine, by each of three means in turn. It
 * counts its boots in the CMOS, and after the last it prints "done" and powers off.
 * If it runs on after asking for a reset, it prints a question mark. So it does if its
 * time-stamp counter is above 25 G, as only that of the lab itself is.
 * With BOOTS=0 it halts for ever, and with -1 it restarts for ever.
 */
        .code16
        .globl _start
_start: cli
#if BOOTS
        rdtsc
        cmp $6, %edx
        jae too_far

        mov $0x40, %al
        out %al, $0x70
        in $0x71, %al
        inc %al
        out %al, $0x71
#if BOOTS > 0
        cmp $BOOTS, %al
        jae done
#endif

        aam $3
        cmp $1, %al
        jb chipset
        je keyboard
        lidt %cs:no_table
        mov %cr0, %eax
        or $1, %al
        mov %eax, %cr0
        ud2
chipset:
        mov $0xcf9, %dx
        mov $6, %al
        out %al, %dx
        jmp too_far
keyboard:
        mov $0xfe, %al
        out %al, $0x64
too_far:
        mov $0x3f8, %dx
        mov $'?', %al
        out %al, %dx

done:   mov $0x3f8, %dx
        .irp letter, 'd', 'o', 'n', 'e'
        mov $\letter, %al
        out %al, %dx
        .endr
        mov $0x604, %dx
        mov $0x2000, %ax
        out %ax, %dx
#endif
1:      hlt
        jmp 1b

no_table:
        .zero 6
        .org 510
        .word 0xaa55
