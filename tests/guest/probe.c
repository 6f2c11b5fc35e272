/*
 * Measurements that the system tests take inside a guest. Each prints "name=number" pairs.
 * With METER=1 in the environment it also reads the lab's meter, which no real processor has.
 */
#define _GNU_SOURCE
#include <linux/perf_event.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "../../guest-images/workloads/work.h"

enum { METER = 0x4c414200, METER_SLOTS = 18, MOST_EVENTS = 8 };

struct event {
    int fd;
    volatile struct perf_event_mmap_page *page;
};

static void fail(const char *what)
{
    perror(what);
    exit(1);
}

/*
 * Takes instructions, branches, cycles, ref-cycles or a raw code such as 0x40, with :u or :k, with
 * :a for the whole CPU, and with /PERIOD to sample.
 */
static struct event open_event(const char *name)
{
    const char *flags = strchrnul(name, ':'), *period = strchr(name, '/');
    struct perf_event_attr attr = {
        .size = sizeof attr,
        .type = name[0] == '0' ? PERF_TYPE_RAW : PERF_TYPE_HARDWARE,
        .sample_period = period ? atol(period + 1) : 0,
        .config = name[0] == '0' ? strtoul(name, NULL, 16)
                : name[0] == 'i' ? PERF_COUNT_HW_INSTRUCTIONS
                : name[0] == 'b' ? PERF_COUNT_HW_BRANCH_INSTRUCTIONS
                : name[0] == 'r' ? PERF_COUNT_HW_REF_CPU_CYCLES
                                 : PERF_COUNT_HW_CPU_CYCLES,
        .exclude_kernel = !!strchr(flags, 'u'),
        .exclude_user = !!strchr(flags, 'k'),
        .pinned = 1,
    };
    int whole_cpu = !!strchr(flags, 'a');
    struct event event = { .fd = syscall(SYS_perf_event_open, &attr, -whole_cpu, whole_cpu - 1, -1, 0) };

    if (event.fd < 0)
        fail(name);
    event.page = mmap(NULL, 4096, PROT_READ, MAP_SHARED, event.fd, 0);
    if (event.page == MAP_FAILED)
        fail("mmap");
    return event;
}

/* Through RDPMC, which adds only a few guest instructions to what is being measured. */
static uint64_t read_event(struct event event)
{
    uint64_t count;
    uint32_t sequence;

    do {
        sequence = event.page->lock;
        if (!event.page->index)
            return read(event.fd, &count, sizeof count) == sizeof count ? count : (fail("read"), 0);
        count = event.page->offset + ((int64_t)(__builtin_ia32_rdpmc(event.page->index - 1) << 16) >> 16);
    } while (event.page->lock != sequence);
    return count;
}

static int has_meter(void)
{
    return getenv("METER") && *getenv("METER");
}

static void read_meter(uint64_t *slots)
{
    for (int i = 0; i < METER_SLOTS; i++)
        slots[i] = __builtin_ia32_rdpmc(METER + i);
}

static void print_meter(const uint64_t *before, const uint64_t *after)
{
    static const char *const whats[] = { "instructions", "branches", "conditional", "cycles" };
    static const char *const rings[] = { "host_kernel", "host_user", "guest_kernel", "guest_user" };

    for (int i = 0; i < 16; i++)
        printf("%s.%s=%lu ", rings[i % 4], whats[i / 4], after[i] - before[i]);
    printf("exits=%lu returns=%lu\n", after[16] - before[16], after[17] - before[17]);
}

static uint64_t nanoseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ul + now.tv_nsec;
}

static struct event opened[MOST_EVENTS];

/* One more workload: read the first event from ring 3. */
static void read_often(long n)
{
    for (; n > 0; n--)
        read_event(opened[0]);
}

/* count KIND N EVENT...: the events, and the meter, over one workload. */
static void count(int argc, char **argv)
{
    workload *run = argc > 2 && !strcmp(argv[0], "read") ? read_often : find_workload(argv[0]);
    int events = argc - 2, metered = has_meter();
    long n = atol(argv[1]);
    uint64_t counts[MOST_EVENTS] = { 0 }, before[METER_SLOTS] = { 0 }, after[METER_SLOTS] = { 0 };

    for (int i = 0; i < events; i++)
        opened[i] = open_event(argv[2 + i]);
    run(10); /* takes the page faults */
    uint64_t start = nanoseconds();
    for (int i = 0; i < events; i++)
        counts[i] = read_event(opened[i]);
    if (metered)
        read_meter(before);
    run(n);
    if (metered)
        read_meter(after);
    for (int i = 0; i < events; i++)
        counts[i] = read_event(opened[i]) - counts[i];

    printf("nanoseconds=%lu\n", nanoseconds() - start);
    for (int i = 0; i < events; i++)
        printf("%s=%lu\n", argv[2 + i], counts[i]);
    if (metered)
        print_meter(before, after);
}

/* The events between two RDPMCs around a loop: 2n + 3 instructions, the first RDPMC among them. */
static uint32_t around_loop(struct event event, long n)
{
    uint32_t first, second, sequence;

    do {
        sequence = event.page->lock;
        asm volatile("rdpmc; mov %%eax, %0; mov %3, %%rdx; 1: dec %%rdx; jnz 1b; rdpmc"
                     : "=&r"(first), "=&a"(second) : "c"(event.page->index - 1), "r"(n) : "rdx", "cc");
    } while (event.page->lock != sequence);
    return second - first;
}

/* The event and the meter's user branches, at the same distance from each other every time. */
__attribute__((noipa)) static void read_pair(struct event event, int metered, uint64_t *pair)
{
    if (read(event.fd, pair, sizeof *pair) != sizeof *pair)
        fail("read");
    pair[1] = metered ? __builtin_ia32_rdpmc(METER + 7) : 0;
}

/*
 * beside OTHER N EVENT...: opens each event in turn while OTHER is open. Each is read by the kernel
 * around a loop of N rounds and ten times within it. The meter gives the user instructions.
 */
static void beside(int argc, char **argv)
{
    workload *spin = find_workload("spin");

    open_event(argv[0]);
    for (int i = 2; i < argc; i++) {
        struct event event = open_event(argv[i]);
        uint64_t counts[11], meter[11];

        for (int part = 0; part <= 10; part++) {
            if (part)
                spin(atol(argv[1]) / 10);
            meter[part] = has_meter() ? __builtin_ia32_rdpmc(METER + 3) : 0;
            if (read(event.fd, &counts[part], sizeof *counts) != sizeof *counts)
                fail("read");
        }
        munmap((void *)event.page, 4096);
        close(event.fd);
        printf("count%d=%lu meter%d=%lu\n", i - 2, counts[10] - counts[0], i - 2, meter[10] - meter[0]);
    }
}

/*
 * steps STEP...: a generated scenario. "oN=EVENT" opens event N, "rN" reads it, "cN" reads and closes
 * it, "s" lets another task run, and "KIND=N" is a workload. Reading R prints the count, and the
 * meter's user instructions, branches and cycles over the same time.
 */
static void steps(int argc, char **argv)
{
    static const int slots[] = { 3, 7, 15 };
    static uint64_t at_open[MOST_EVENTS][3], readings[256][4];
    int taken = 0;

    for (int i = 0; i < argc && taken < 256; i++) {
        char *step = argv[i], *value = strchr(step, '=');
        int n = atoi(step + 1) % MOST_EVENTS;

        if (step[0] == 'o') {
            for (int slot = 0; slot < 3; slot++)
                at_open[n][slot] = __builtin_ia32_rdpmc(METER + slots[slot]);
            opened[n] = open_event(value + 1);
        } else if (value) {
            *value = 0;
            find_workload(step)(atol(value + 1));
        } else if (step[0] == 's') {
            usleep(100);
        } else {
            if (read(opened[n].fd, readings[taken], sizeof(uint64_t)) != sizeof(uint64_t))
                fail("read");
            for (int slot = 0; slot < 3; slot++)
                readings[taken][slot + 1] = __builtin_ia32_rdpmc(METER + slots[slot]) - at_open[n][slot];
            taken++;
            if (step[0] == 'c') {
                munmap((void *)opened[n].page, 4096);
                close(opened[n].fd);
            }
        }
    }
    for (int i = 0; i < taken; i++)
        printf("count%d=%lu instructions%d=%lu branches%d=%lu cycles%d=%lu\n", i, readings[i][0],
               i, readings[i][1], i, readings[i][2], i, readings[i][3]);
}

/* wander: a loop of a million rounds on each CPU in turn, twenty times in all. */
static void wander(void)
{
    struct event branches = open_event("branches:u");
    int cpus = sysconf(_SC_NPROCESSORS_ONLN), moves = 0, metered = has_meter();
    workload *spin = find_workload("spin");
    uint64_t first[2], last[2];

    read_pair(branches, metered, first);
    for (int round = 0; round < 20; round++) {
        cpu_set_t one;

        CPU_ZERO(&one);
        CPU_SET(round % cpus, &one);
        if (sched_setaffinity(0, sizeof one, &one))
            fail("sched_setaffinity");
        moves += cpus > 1 && sched_getcpu() == round % cpus;
        spin(1000000);
    }
    read_pair(branches, metered, last);
    printf("moves=%d branches=%lu meter=%lu\n", moves, last[0] - first[0], last[1] - first[1]);
}

static sigjmp_buf recovery;
static greg_t trap_number, error_code, fault_address;

static void on_fault(int signal, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

    (void)signal, (void)info;
    trap_number = registers[REG_TRAPNO];
    error_code = registers[REG_ERR];
    fault_address = registers[REG_RIP];
    siglongjmp(recovery, 1);
}

/* Prints the trap that the instruction causes, and whether it is blamed on the right address. */
#define TRY(name, instruction, ecx)                                                              \
    do {                                                                                         \
        static greg_t address;                                                                   \
        trap_number = error_code = 0;                                                            \
        if (!sigsetjmp(recovery, 1))                                                             \
            asm volatile("lea 1f(%%rip), %%rax; mov %%rax, %0; 1: " instruction                  \
                         : "=m"(address) : "c"(ecx) : "rax", "rdx");                             \
        printf(name ".trap=%lld " name ".code=%lld " name ".in_place=%d\n", trap_number,         \
               error_code, fault_address == address);                                            \
    } while (0)

/* rdpmc: ring 3 reads its counters, and gets the faults that it should. */
static void rdpmc(void)
{
    struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };

    sigaction(SIGSEGV, &action, NULL);
    TRY("forbidden", "rdpmc", 0);
    struct event instructions = open_event("instructions:u"), branches = open_event("branches:u");

    printf("instructions=%u branches=%u\n", around_loop(instructions, 100000), around_loop(branches, 100000));
    TRY("prefixed", ".byte 0x66, 0x48; rdpmc", instructions.page->index - 1);
    TRY("absent", "rdpmc", 64);
    TRY("privileged", "rdmsr", 0);
    TRY("selector", "mov %%ecx, %%fs", 0x1230);
}

/* step: a debugger steps over RDPMC, and stops at the next instruction. */
static void step(void)
{
    struct user_regs_struct before, after;
    pid_t child = fork();

    if (child == 0) {
        struct event event = open_event("instructions:u");

        ptrace(PTRACE_TRACEME, 0, 0, 0);
        asm volatile("int3; rdpmc; nop; nop" : : "c"(event.page->index - 1) : "rax", "rdx");
        _exit(0);
    }
    waitpid(child, NULL, 0);
    ptrace(PTRACE_GETREGS, child, 0, &before);
    ptrace(PTRACE_SINGLESTEP, child, 0, 0);
    int status;
    waitpid(child, &status, 0);
    ptrace(PTRACE_GETREGS, child, 0, &after);
    printf("signal=%d advanced=%llu\n", WSTOPSIG(status), after.rip - before.rip);
    kill(child, SIGKILL);
}

/* What the meter counts while a shell command runs. */
static int shell(const char *command)
{
    uint64_t before[METER_SLOTS], after[METER_SLOTS];

    read_meter(before);
    int status = system(command);
    read_meter(after);
    print_meter(before, after);
    return status != 0;
}

int main(int argc, char **argv)
{
    const char *verb = argc > 1 ? argv[1] : "";

    if (!strcmp(verb, "count") && argc >= 4 && argc <= 4 + MOST_EVENTS)
        count(argc - 2, argv + 2);
    else if (!strcmp(verb, "beside") && argc >= 5)
        beside(argc - 2, argv + 2);
    else if (!strcmp(verb, "steps"))
        steps(argc - 2, argv + 2);
    else if (!strcmp(verb, "shell") && argc == 3)
        return shell(argv[2]);
    else if (!strcmp(verb, "wander"))
        wander();
    else if (!strcmp(verb, "rdpmc"))
        rdpmc();
    else if (!strcmp(verb, "step"))
        step();
    else
        return fputs("usage: probe count KIND N EVENT... | beside OTHER N EVENT... | steps STEP... | shell COMMAND | wander | rdpmc | step\n", stderr), 2;
    return 0;
}
