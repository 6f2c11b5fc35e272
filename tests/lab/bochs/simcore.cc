// The simulated processors: their CPUID, and the events that each kind of instruction causes.
// SPDX-License-Identifier: LGPL-2.1-or-later
#include "bochs.h"
#include "cpu.h"
#include "cpuid.h"
#include "decoder/ia_opcodes.h"
#include "simcore.h"
#include "simrecords.h"

#include <string>

SimModel simmodel;
Bit8u simpmu_kind[BX_IA_LAST][2];

namespace {

const SimModel MODELS[] = {
  {"skylake", 4, 4, 3, 4, 0},
  {"icelake", 5, 8, 4, 5, 4},
  {"sapphire-rapids", 5, 8, 4, 6, 8},
  {"alder-lake", 5, 8, 4, 6, 8, 0x00090672, 1},
  {"arrow-lake", 6, 10, 4, 8, 8, 0x000c0662, 3},
};

// Where each kind's slots go, in tenths. The order is that of PERF_METRICS: retiring, bad speculation,
// front end and back end, and then a part of each: heavy operations, mispredicts, fetch latency, memory.
const unsigned SHARES[SIMPMU_KINDS][MOST_METRICS] = {
  {7, 0, 1, 2, 0, 0, 0, 0}, // plain
  {1, 0, 1, 8, 0, 0, 1, 7}, // memory
  {5, 1, 2, 2, 5, 0, 1, 0}, // heavy
  {2, 1, 7, 0, 0, 1, 5, 0}, // branch
  {3, 5, 2, 0, 0, 4, 1, 0}, // conditional
};

Bit64u cycles_of(unsigned kind) { return kind >= SIMPMU_BRANCH ? 3 : 2; }

bool starts_with(const std::string &name, std::initializer_list<const char *> prefixes)
{
  for (const char *prefix : prefixes)
    if (name.rfind(std::string("BX_IA_") + prefix, 0) == 0) return true;
  return false;
}

unsigned kind_of(const std::string &name, bool has_memory_operand)
{
  if (starts_with(name, {"JMP", "CALL", "RET", "IRET", "INT_", "INT3", "SYS"})) return SIMPMU_BRANCH;
  if (starts_with(name, {"J", "LOOP"})) return SIMPMU_CONDITIONAL;
  if (starts_with(name, {"REP_", "DIV", "IDIV", "CPUID", "RDMSR", "WRMSR", "RDPMC", "RDTSC", "VMREAD", "VMWRITE",
                         "VMRESUME", "XSAVE", "XRSTOR"}))
    return SIMPMU_HEAVY;
  if (starts_with(name, {"LEA_", "NOP"})) return SIMPMU_PLAIN;
  return has_memory_operand || starts_with(name, {"PUSH", "POP_"}) ? SIMPMU_MEMORY : SIMPMU_PLAIN;
}

// Leaf 0xA of a hybrid shows only what both kinds of core have.
void describe_counters(cpuid_function_t *leaf)
{
  const bool hybrid = simmodel.hybrid_signature;
  const unsigned general = !hybrid ? simmodel.general : simmodel.version < 6 ? 6 : 8;
  const unsigned fixed = hybrid ? 3 : simmodel.fixed;
  leaf->eax = (leaf->eax & ~0xffff) | general << 8 | simmodel.version;
  leaf->edx = (leaf->edx & ~0x1f) | fixed;
  if (simmodel.version >= 5) leaf->ecx = bit(fixed) - 1;
  if (simmodel.version == 0) *leaf = {};
}

void describe_hybrid(Bit32u function, Bit32u subfunction, cpuid_function_t *leaf)
{
  const bool extended = simmodel.version >= 6;
  switch (function) {
    case 0: leaf->eax = 0x23; break;
    case 1: leaf->eax = simmodel.hybrid_signature; break;
    case 7:
      if (subfunction == 0) leaf->edx |= bit(15);
      if (subfunction == 1 && extended) leaf->eax |= bit(8);
      break;
    case 0x1a: *leaf = {0x40000000 | simmodel.native_model}; break;
    case 0x21 ... 0x23:
      *leaf = {};
      // Subleaf 1 exists, and so do the second unit mask and the equality bit.
      if (function == 0x23 && extended && subfunction == 0) *leaf = {3, 3};
      if (function == 0x23 && extended && subfunction == 1)
        *leaf = {Bit32u(bit(simmodel.general) - 1), Bit32u(bit(simmodel.fixed) - 1)};
      break;
  }
}

} // namespace

void simcore_init()
{
  for (const SimModel &model : MODELS)
    if (model.name == std::string(getenv("SIMPMU_MODEL"))) simmodel = model;
  if (getenv("SIMPMU_ABSENT")) simmodel.version = simmodel.general = simmodel.fixed = simmodel.metrics = 0;
  simrecords.has_pebs = getenv("SIMPMU_PRECISE") && simmodel.metrics;
  simrecords.has_lbr = getenv("SIMPMU_PRECISE") && simmodel.version == 4;
  for (unsigned opcode = 0; opcode < BX_IA_LAST; opcode++)
    for (unsigned registers_only : {0, 1})
      simpmu_kind[opcode][registers_only] = kind_of(get_bx_opcode_name(opcode), !registers_only);
}

Bit64u simcore_conditional_event() { return simmodel.version >= 5 ? 0x11c4 : 0x01c4; }

Bit64u simcore_events(Bit64u select, const SimMix mix)
{
  const Bit64u conditional = mix[SIMPMU_CONDITIONAL];
  const Bit64u branches = conditional + mix[SIMPMU_BRANCH];
  const Bit64u instructions = branches + mix[SIMPMU_PLAIN] + mix[SIMPMU_MEMORY] + mix[SIMPMU_HEAVY];
  const Bit64u cycles = 2 * instructions + branches;
  const unsigned event = select & 0xff, umask = select >> 8 & 0xff, cmask = select >> 24 & 0xff;
  const unsigned umask2 = select >> 40 & 0xff;
  const bool invert = select & bit(23);
  Bit64u total;

  if (event == 0xc0 && invert && cmask == 16) return cycles;
  if ((select & 0xffff) == 0x83d0) return mix[SIMPMU_MEMORY];
  switch (event) {
    case 0x00: total = 0; break;
    case 0x3c: total = umask == 0 ? cycles : instructions; break;
    case 0xc0: total = instructions; break;
    case 0xc4: total = (select & 0xffff) == simcore_conditional_event() ? conditional : branches; break;
    case 0xc5: total = conditional / 64; break;
    default:
      if ((select & 0xffff) == SLOTS) total = simmodel.slots_per_cycle * cycles;
      else total = instructions / (2 + ((event ^ umask ^ umask2) & 63));
  }
  return cmask > 1 ? total / cmask : total;
}

Bit64u simcore_metric(unsigned byte, const SimMix mix)
{
  Bit64u parts = 0;
  for (unsigned kind = 0; kind < SIMPMU_KINDS; kind++) parts += mix[kind] * cycles_of(kind) * SHARES[kind][byte];
  return parts * simmodel.slots_per_cycle;
}

// Also hides power management and any unused debug store, and says that the clock runs at 1 GHz.
void simpmu_cpuid(Bit32u function, Bit32u subfunction, cpuid_function_t *leaf)
{
  if (simmodel.hybrid_signature) describe_hybrid(function, subfunction, leaf);
  switch (function) {
    case 1:
      leaf->ecx &= ~(BX_CPUID_STD1_ECX_DTES64 | BX_CPUID_STD1_ECX_DS_CPL | BX_CPUID_STD1_ECX_EST);
      leaf->edx &= ~(BX_CPUID_STD1_EDX_DEBUG_STORE | BX_CPUID_STD1_EDX_ACPI | BX_CPUID_STD1_EDX_THERMAL_MONITOR);
      if (simrecords.has_pebs) {
        leaf->ecx |= BX_CPUID_STD1_ECX_DTES64;
        leaf->edx |= BX_CPUID_STD1_EDX_DEBUG_STORE;
      }
      break;
    case 6: *leaf = {4, 0, 0, 0}; break;
    case 0xa: describe_counters(leaf); break;
    case 0x15: *leaf = {1, 1, 1000000000, 0}; break;
    case 0x16: *leaf = {1000, 1000, 100, 0}; break;
  }
}
