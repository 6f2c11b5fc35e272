/* Prints its registers, its stack and its mappings, from a signal's handler below a few calls. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

extern char *__libc_stack_end;

__attribute__((noinline)) static void report(void)
{
    static const int dwarf[] = { REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8,
                                 REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP };
    static ucontext_t now;
    FILE *maps = fopen("/proc/self/maps", "r");

    getcontext(&now);
    for (int number = 0; number < 17; number++)
        printf("%llx ", now.uc_mcontext.gregs[dwarf[number]]);
    puts("");
    for (unsigned char *byte = (void *)now.uc_mcontext.gregs[REG_RSP]; byte < (unsigned char *)__libc_stack_end; byte++)
        printf("%02x", *byte);
    puts("");
    for (int letter; (letter = getc(maps)) != EOF;)
        putchar(letter);
    exit(0);
}

__attribute__((always_inline)) static inline void folded_in(void) { report(); }

static void handler(int number) { folded_in(); }

/* Its frame is found by RBP, which a callee has saved. */
__attribute__((noinline)) static int with_alloca(int bytes)
{
    volatile char buffer[bytes];

    buffer[0] = raise(SIGUSR1);
    return buffer[0];
}

int main(int argc, char **argv)
{
    signal(SIGUSR1, handler);
    return with_alloca(100 * argc) + 1;
}
