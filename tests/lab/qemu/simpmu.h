/* State of the simulated PMU. SPDX-License-Identifier: GPL-2.0-or-later */
#ifndef I386_SIMPMU_H
#define I386_SIMPMU_H

#define SIMPMU_COUNTERS 6

enum { SIMPMU_PLAIN, SIMPMU_BRANCH, SIMPMU_CONDITIONAL, SIMPMU_KINDS };

/* A "ring" is where code runs: host or guest, kernel or user. */
enum { SIMPMU_USER = 1, SIMPMU_GUEST = 2, SIMPMU_RINGS = 4 };

#define SIMPMU_STARTED(pc, kind, ring) \
    (1 << 16 | (kind) << 14 | (ring) << 12 | ((pc) & 0xfff))
#define SIMPMU_STARTED_OFFSET(s) ((s) & 0xfff)
#define SIMPMU_STARTED_RING(s)   ((s) >> 12 & 3)
#define SIMPMU_STARTED_KIND(s)   ((s) >> 14 & 3)

typedef struct SimPmu {
    uint64_t retired[SIMPMU_KINDS][SIMPMU_RINGS];
    uint64_t exits;   /* #VMEXITs so far */
    uint64_t returns; /* those after which the host ran in ring 3 */
    uint64_t host_user_seen; /* its instructions there, at the latest VMRUN */
    uint64_t interrupt_at;   /* the instruction total at which a skidding interrupt lands */
    int64_t budget;   /* instructions until the next overflow check */
    uint32_t started; /* the latest instruction that was counted */
    uint64_t disabled; /* PerfMonV2: the complement of the global control, which resets to all ones */
    uint64_t status;
    uint64_t ctl[SIMPMU_COUNTERS];
    uint64_t ctr[SIMPMU_COUNTERS];
    uint64_t seen[SIMPMU_COUNTERS]; /* source total already added to ctr */
} SimPmu;

struct CPUArchState;
uint64_t simpmu_read(struct CPUArchState *env, int index);
bool simpmu_has_v2(void);
bool simpmu_meter(struct CPUArchState *env, uint32_t index, uint64_t *value);
bool simpmu_rdmsr(struct CPUArchState *env, uint32_t msr, uint64_t *value);
bool simpmu_wrmsr(struct CPUArchState *env, uint32_t msr, uint64_t value);
void simpmu_enter_guest(struct CPUArchState *env);
void simpmu_abort_insn(struct CPUArchState *env);

#endif
