/*
 * A program for `profile`, whose work lies in known places.
 *   layers all N       Everything below, for about 100 N instructions
 *   layers compute N   Five functions with unequal shares
 *   layers maze N      A new stack for every few thousand instructions
 *   layers jit N       Code from no file, with a perf map
 *   layers page        Needs more memory than there is, and prints the change in /proc/vmstat
 */
#define _GNU_SOURCE
#include <cpuid.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noipa)) static

static volatile long sink;
static long scale;

__attribute__((always_inline)) static inline void churn(long rounds)
{
    for (long round = 0; round < rounds; round++)
        sink += round;
}

APART void fifth(void) { churn(scale * 1); }
APART void fourth(void) { churn(scale * 3 / 2); fifth(); sink++; }
APART void third(void) { churn(scale * 2); }
APART void second(void) { volatile char untouched[scale > 0 ? 20000 : 1]; untouched[0] = 0; churn(scale * 3 + untouched[0]); third(); }
APART void first(void) { churn(scale * 4); second(); fourth(); sink++; }

/* In the lab, samples can keep step with a loop whose rounds are all alike. */
__attribute__((always_inline)) static inline void dawdle(void)
{
    static unsigned noise;

    noise = noise * 1664525 + 1013904223;
    churn(noise >> 28);
}

APART void run_cpuid(void)
{
    for (unsigned round = 0, a, b, c, d; round < scale / 50; round++) {
        __cpuid(0, a, b, c, d);
        dawdle();
        sink += a + b + c + d;
    }
}

APART void read_file(void)
{
    char bytes[512];
    int file = open("/proc/self/exe", O_RDONLY);

    for (long round = 0; round < scale / 200; round++) {
        sink += pread(file, bytes, sizeof bytes, 0);
        dawdle();
    }
}

APART void read_clock(void)
{
    struct timespec now;

    for (long round = 0; round < scale / 50; round++)
        clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
}

APART int compare(const void *a, const void *b) { churn(scale / 20); return memcmp(a, b, 1); }
APART void sort(void) { char letters[] = "edcba"; qsort(letters, 5, 1, compare); sink += *letters; }
APART void on_signal(int number) { churn(scale / 3 + number); }
APART void *in_thread(void *unused) { pthread_setname_np(pthread_self(), "helper"); churn(scale / 3); return unused; }

APART void left(unsigned long path);
APART void right(unsigned long path) { path < 2 ? churn(1000) : path & 1 ? left(path / 2) : right(path / 2); sink++; }
APART void left(unsigned long path) { path < 2 ? churn(1000) : path & 1 ? left(path / 2) : right(path / 2); sink--; }

APART void jit(void)
{
    /* 1: dec %rdi; jnz 1b; ret */
    static const unsigned char code[] = { 0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3 };
    void *page = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char path[40];

    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    dprintf(creat(path, 0644), "%lx %zx JS:*count down\n", (long)page, sizeof code);
    ((void (*)(long))memcpy(page, code, sizeof code))(scale * 50);
}

static void read_all(const char *path, char *text, int room)
{
    int file = open(path, O_RDONLY), length = 0;

    for (int more; (more = read(file, text + length, room - 1 - length)) > 0;)
        length += more;
}

/* It waits for a line before and after, so that a watcher sees the same stretch. */
static void page(void)
{
    static char before[9999] = "-", after[9999] = "-", memory[9999], line[2];

    read_all("/proc/meminfo", memory, sizeof memory);
    long bytes = (atol(strstr(memory, "MemAvailable:") + 13) << 10) + (24 << 20);
    char *area = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mlockall(MCL_CURRENT | MCL_ONFAULT);
    munlock(area, bytes);
    madvise(area, bytes, MADV_NOHUGEPAGE);
    sink += write(1, "ready\n", 6) + read(0, line, 1);
    read_all("/proc/vmstat", before, sizeof before);
    for (long at = 0; at < bytes + (8 << 20); at += 4096)
        area[at % bytes]++;
    /* While memory is short, the next fault would set off more paging. */
    munmap(area, bytes);
    sleep(3);
    read_all("/proc/vmstat", after, sizeof after);
    sink += write(1, "paged\n", 6) + read(0, line, 1);
    printf("%s--\n%s", before, after);
}

int main(int argc, char **argv)
{
    const char *verb = argc > 1 ? argv[1] : "";
    pthread_t thread;

    scale = argc > 2 ? atol(argv[2]) : 0;
    if (!strcmp(verb, "page"))
        page();
    if (!strcmp(verb, "jit"))
        jit();
    for (long round = 0; !strcmp(verb, "maze") && round < scale / 50; round++)
        left(random() | 1L << 31);
    if (!strcmp(verb, "all") || !strcmp(verb, "compute"))
        first();
    if (!strcmp(verb, "all")) {
        run_cpuid();
        read_file();
        read_clock();
        sort();
        signal(SIGUSR1, on_signal);
        raise(SIGUSR1);
        pthread_create(&thread, 0, in_thread, 0);
        pthread_join(thread, 0);
    }
    return 0;
}
