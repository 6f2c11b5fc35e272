/*
 * Work for the commands that watch a guest from outside. It prints the lab's meter around it.
 *   everywhere SPINS SYSTEM_CALLS CPUIDS PORT_READS MIB
 * These cost, in turn, the guest's programs, its kernel, the host's kernel, the VMM, and memory.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/io.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../guest-images/workloads/work.h"

enum { METER = 0x4c414200, CYCLES = 12, EXITS = 16, SLOTS = 17, UNUSED_PORT = 0x80 };

int main(int argc, char **argv)
{
    static const char *const places[] = { "host_kernel", "vmm", "guest_kernel", "guest_user" };
    uint64_t meter[SLOTS];
    char random[64];

    if (argc != 6 || ioperm(UNUSED_PORT, 1, 1))
        return fputs("usage, as root: everywhere SPINS SYSTEM_CALLS CPUIDS PORT_READS MIB\n", stderr), 2;
    long bytes = atol(argv[5]) << 20;
    volatile char *memory = malloc(bytes);

    for (int slot = 0; slot < SLOTS; slot++)
        meter[slot] = __builtin_ia32_rdpmc(METER + slot);
    find_workload("spin")(atol(argv[1]));
    for (long n = atol(argv[2]); n > 0; n--)
        syscall(SYS_getrandom, random, sizeof random, 0);
    find_workload("cpuid")(atol(argv[3]));
    for (long n = atol(argv[4]); n > 0; n--)
        inb(UNUSED_PORT);
    for (long at = 0; at < bytes; at += 4096)
        memory[at] = 1;
    for (int slot = 0; slot < SLOTS; slot++)
        meter[slot] = __builtin_ia32_rdpmc(METER + slot) - meter[slot];

    for (int place = 0; place < 4; place++)
        printf("%s.instructions=%lu %s.cycles=%lu\n", places[place], meter[place], places[place],
               meter[CYCLES + place]);
    printf("exits=%lu\n", meter[EXITS]);
    return 0;
}
