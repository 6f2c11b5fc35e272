/*
 * A simulated AMD core PMU for TCG: six 48-bit counters with the USR, OS,
 * GuestOnly and HostOnly filters, and an overflow interrupt through LVTPC.
 * With PerfMonV2 it also has the global control and status.
 *
 * Translated code adds to env->simpmu.retired[kind][ring]. A counter is
 * derived from those totals on demand, so it costs nothing while it runs.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */
#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "cpu.h"
#include "exec/helper-proto.h"
#include "hw/i386/apic.h"

#define CTL_USR        (1ull << 16)
#define CTL_OS         (1ull << 17)
#define CTL_INT        (1ull << 20)
#define CTL_EN         (1ull << 22)
#define CTL_GUEST_ONLY (1ull << 40)
#define CTL_HOST_ONLY  (1ull << 41)
#define CTR_RANGE      (1ull << 48)
#define ALL_COUNTERS   ((1ull << SIMPMU_COUNTERS) - 1)
#define GLOBAL_STATUS  0xc0000300
#define GLOBAL_CTL     0xc0000301
#define STATUS_CLR     0xc0000302
#define STATUS_SET     0xc0000303
#define METER          0x4c414200
#define MSR_SKID       0x4c414200 /* a write does what --skid does */
#define MAX_PER_INSN   3 /* no event grows faster than cycles on a branch */

/* Faults of real hosts, which ../run switches on through the environment. */
static uint64_t skid;
static uint64_t side_bits = CTL_GUEST_ONLY | CTL_HOST_ONLY;

static bool has_v2;

static void __attribute__((constructor)) read_switches(void)
{
    if (getenv("SIMPMU_SKID")) {
        skid = strtoull(getenv("SIMPMU_SKID"), NULL, 10);
    }
    if (getenv("SIMPMU_IGNORE_SIDES")) {
        side_bits = 0;
    }
    has_v2 = getenv("SIMPMU_PERFMON_V2") && !getenv("SIMPMU_ABSENT");
}

bool simpmu_has_v2(void)
{
    return has_v2;
}

static bool counts_in(uint64_t ctl, int ring)
{
    uint64_t side = ctl & side_bits;

    if (!(ctl & CTL_EN) || !(ctl & (ring & SIMPMU_USER ? CTL_USR : CTL_OS))) {
        return false;
    }
    return side != (ring & SIMPMU_GUEST ? CTL_HOST_ONLY : CTL_GUEST_ONLY);
}

static uint64_t event_total(const SimPmu *p, uint64_t ctl, int ring)
{
    unsigned event = (ctl & 0xff) | ((ctl >> 24) & 0xf00);
    unsigned umask = (ctl >> 8) & 0xff;
    uint64_t conditional = p->retired[SIMPMU_CONDITIONAL][ring];
    uint64_t branches = conditional + p->retired[SIMPMU_BRANCH][ring];
    uint64_t insns = branches + p->retired[SIMPMU_PLAIN][ring];

    switch (event) {
    case 0x0c0: return insns;
    case 0x0c2: return branches;
    case 0x0d1: return conditional;
    case 0x0c3: return conditional / 64;
    case 0x076: return 2 * insns + branches;
    case 0x000:
    case 0xfff: return 0;
    default:    return insns / (2 + ((event ^ umask) & 63));
    }
}

static uint64_t source(const SimPmu *p, int i)
{
    unsigned cmask = (p->ctl[i] >> 24) & 0xff;
    uint64_t sum = 0;

    for (int ring = 0; ring < SIMPMU_RINGS; ring++) {
        if (counts_in(p->ctl[i], ring)) {
            sum += event_total(p, p->ctl[i], ring);
        }
    }
    return sum / MAX(cmask, 1);
}

static uint64_t all_instructions(const SimPmu *p)
{
    uint64_t sum = 0;

    for (int ring = 0; ring < SIMPMU_RINGS; ring++) {
        sum += event_total(p, 0x0c0, ring);
    }
    return sum;
}

/* Brings every counter up to date and raises the interrupt on a wrap. */
static void settle(CPUX86State *env)
{
    SimPmu *p = &env->simpmu;
    bool interrupt = false;

    for (int i = 0; i < SIMPMU_COUNTERS; i++) {
        uint64_t now = source(p, i);

        if (now <= p->seen[i]) {
            continue;
        }
        p->ctr[i] += p->disabled >> i & 1 ? 0 : now - p->seen[i];
        p->seen[i] = now;
        if (p->ctr[i] >= CTR_RANGE) {
            p->ctr[i] %= CTR_RANGE;
            p->status |= 1ull << i;
            interrupt |= !!(p->ctl[i] & CTL_INT);
        }
    }
    if (interrupt && !p->interrupt_at) {
        p->interrupt_at = all_instructions(p) + skid;
    }
    if (p->interrupt_at && all_instructions(p) >= p->interrupt_at) {
        CPUState *cs = env_cpu(env);
        uint32_t could_do_io = cs->can_do_io;

        p->interrupt_at = 0;

        /* The interrupt is taken at the next block, so -icount stays exact. */
        cs->can_do_io = 1;
        qemu_mutex_lock_iothread();
        apic_deliver_pmi(env_archcpu(env)->apic_state);
        qemu_mutex_unlock_iothread();
        cs->can_do_io = could_do_io;
    }
}

/* Sets how many instructions may run before a counter could wrap. */
static void arm(SimPmu *p)
{
    p->budget = p->interrupt_at ? p->interrupt_at - all_instructions(p) : INT64_MAX;
    for (int i = 0; i < SIMPMU_COUNTERS; i++) {
        if ((p->ctl[i] & (CTL_EN | CTL_INT)) == (CTL_EN | CTL_INT) && !(p->disabled >> i & 1)) {
            p->budget = MIN(p->budget, (int64_t)((CTR_RANGE - p->ctr[i]) / MAX_PER_INSN));
        }
    }
}

void helper_simpmu_poll(CPUX86State *env)
{
    settle(env);
    arm(&env->simpmu);
}

/* The PMU exists only on a CPU model with perfctr-core. */
static bool decode_msr(CPUX86State *env, uint32_t msr, int *index, bool *is_ctl)
{
    if (!(env->features[FEAT_8000_0001_ECX] & CPUID_EXT3_PERFCORE)) {
        return false;
    }
    if (msr - 0xc0010000 < 8) {
        *index = msr & 3;
        *is_ctl = !(msr & 4);
        return true;
    }
    *index = (msr - 0xc0010200) / 2;
    *is_ctl = !(msr & 1);
    return msr - 0xc0010200 < 2 * SIMPMU_COUNTERS;
}

static bool is_global(uint32_t msr)
{
    return has_v2 && msr >= GLOBAL_STATUS && msr <= STATUS_SET;
}

uint64_t simpmu_read(CPUX86State *env, int index)
{
    settle(env);
    return env->simpmu.ctr[index];
}

/*
 * The meter: this CPU's true totals, read by RDPMC from any ring, in host or
 * guest, with no exit. ECX = METER | what << 2 | ring. METER + 16 gives VM
 * exits, and METER + 17 those that reached the host's user space.
 */
bool simpmu_meter(CPUX86State *env, uint32_t index, uint64_t *value)
{
    static const unsigned events[] = { 0x0c0, 0x0c2, 0x0d1, 0x076 };
    uint32_t offset = index - METER;

    if (offset < ARRAY_SIZE(events) * SIMPMU_RINGS) {
        *value = event_total(&env->simpmu, events[offset >> 2], offset & 3);
        return true;
    }
    offset -= ARRAY_SIZE(events) * SIMPMU_RINGS;
    *value = offset == 0 ? env->simpmu.exits : env->simpmu.returns;
    return offset <= 1;
}

void simpmu_enter_guest(CPUX86State *env)
{
    SimPmu *p = &env->simpmu;
    uint64_t host_user = event_total(p, 0x0c0, SIMPMU_USER);

    p->returns += host_user != p->host_user_seen;
    p->host_user_seen = host_user;
    p->started = 0;
}

bool simpmu_rdmsr(CPUX86State *env, uint32_t msr, uint64_t *value)
{
    int i;
    bool is_ctl;

    if (is_global(msr)) {
        settle(env);
        *value = msr == GLOBAL_STATUS ? env->simpmu.status :
                 msr == GLOBAL_CTL ? ALL_COUNTERS & ~env->simpmu.disabled : 0;
        return true;
    }
    if (!decode_msr(env, msr, &i, &is_ctl)) {
        return false;
    }
    *value = is_ctl ? env->simpmu.ctl[i] : simpmu_read(env, i);
    return true;
}

bool simpmu_wrmsr(CPUX86State *env, uint32_t msr, uint64_t value)
{
    SimPmu *p = &env->simpmu;
    int i;
    bool is_ctl;

    if (msr == MSR_SKID) {
        skid = value;
        return true;
    }
    if (is_global(msr)) {
        settle(env);
        value &= ALL_COUNTERS;
        p->disabled = msr == GLOBAL_CTL ? ~value : p->disabled;
        p->status &= msr == STATUS_CLR ? ~value : ALL_COUNTERS;
        p->status |= msr == STATUS_SET ? value : 0;
        arm(p);
        return true;
    }
    if (!decode_msr(env, msr, &i, &is_ctl)) {
        return false;
    }
    settle(env);
    if (is_ctl) {
        p->ctl[i] = value;
        p->seen[i] = source(p, i);
    } else {
        p->ctr[i] = value % CTR_RANGE;
    }
    arm(p);
    return true;
}

/* An instruction is counted as it starts; one that faults or exits is not retired. */
void simpmu_abort_insn(CPUX86State *env)
{
    SimPmu *p = &env->simpmu;
    uint32_t page_offset = (env->segs[R_CS].base + env->eip) & 0xfff;

    if (p->started && SIMPMU_STARTED_OFFSET(p->started) == page_offset) {
        p->retired[SIMPMU_STARTED_KIND(p->started)][SIMPMU_STARTED_RING(p->started)]--;
    }
    p->started = 0;
}
