// Sapphire Rapids' PEBS in format 4, and Skylake's LBR in format 5, after the SDM's volume 3B.
// A PEBS record has only its basic group filled in. The LBR records no interrupt and no cycles.
// SPDX-License-Identifier: LGPL-2.1-or-later
#include "bochs.h"
#include "cpu.h"
#include "decoder/ia_opcodes.h"
#include "simcore.h"
#include "simrecords.h"

#include <string_view>

SimRecords simrecords;

namespace {

enum : Bit32u {
  LBR_SELECT = 0x1c8, LBR_TOS = 0x1c9, DEBUGCTL = 0x1d9, PEBS_ENABLE = 0x3f1, PEBS_DATA_CFG = 0x3f2,
  PEBS_LATENCY = 0x3f6, PEBS_FRONTEND = 0x3f7, DS_AREA = 0x600, LBR_FROM = 0x680, LBR_TO = 0x6c0, LBR_INFO = 0xdc0,
};
// In the debug store.
enum { PEBS_INDEX = 0x28, PEBS_END = 0x30, PEBS_THRESHOLD = 0x38, PEBS_RELOADS = 0x40, FIRST_FIXED_RELOAD = 8 };
// Each of these bits of LBR_SELECT but the last leaves some branches out.
enum { IN_KERNEL, IN_USER, CONDITIONAL, CALL, INDIRECT_CALL, RETURN, INDIRECT_JUMP, JUMP, FAR, CALL_STACK };
constexpr unsigned DEPTH = 32;

Bit64u lbr_select, top, from_ips[DEPTH], to_ips[DEPTH], infos[DEPTH], latency, frontend;

unsigned kind_of_branch(unsigned opcode)
{
  if (simpmu_kind[opcode][0] == SIMPMU_CONDITIONAL) return CONDITIONAL;
  const std::string_view name = get_bx_opcode_name(opcode) + strlen("BX_IA_");
  const std::pair<const char *, unsigned> kinds[] = {
    {"CALL_J", CALL}, {"CALL_E", INDIRECT_CALL}, {"RET_", RETURN}, {"JMP_E", INDIRECT_JUMP}, {"JMP_J", JUMP}};
  for (const auto &[prefix, kind] : kinds)
    if (name.rfind(prefix, 0) == 0) return kind;
  return FAR;
}

void write_word(Bit64u address, Bit64u value) { BX_CPU(0)->system_write_qword(address, value); }
Bit64u read_store(unsigned offset) { return BX_CPU(0)->system_read_qword(simrecords.ds_area + offset); }

} // namespace

Bit64u *simrecords_msr(Bit32u msr)
{
  if (simrecords.has_pebs) switch (msr) {
    case PEBS_ENABLE: return &simrecords.pebs_enable;
    case PEBS_DATA_CFG: return &simrecords.pebs_data_cfg;
    case PEBS_LATENCY: return &latency;
    case PEBS_FRONTEND: return &frontend;
    case DS_AREA: return &simrecords.ds_area;
  }
  if (simrecords.has_lbr) switch (msr) {
    case DEBUGCTL: return &simrecords.debugctl;
    case LBR_SELECT: return &lbr_select;
    case LBR_TOS: return &top;
    case LBR_FROM ... LBR_FROM + DEPTH - 1: return &from_ips[msr - LBR_FROM];
    case LBR_TO ... LBR_TO + DEPTH - 1: return &to_ips[msr - LBR_TO];
    case LBR_INFO ... LBR_INFO + DEPTH - 1: return &infos[msr - LBR_INFO];
  }
  return nullptr;
}

bool simrecords_assist(unsigned counter, bool is_adaptive, Bit64u ip, Bit64u *reload)
{
  // Memory, general registers, vector registers, and some number of branches.
  const Bit64u groups = is_adaptive ? simrecords.pebs_data_cfg : 0, sizes[] = {32, 144, 256, 24 * ((groups >> 24 & 0xff) + 1)};
  Bit64u size = 32;
  for (unsigned group = 0; group < 4; group++) size += groups >> group & 1 ? sizes[group] : 0;

  *reload = read_store(PEBS_RELOADS + 8 * (counter < 32 ? counter : FIRST_FIXED_RELOAD + counter - 32));
  const Bit64u index = read_store(PEBS_INDEX), threshold = read_store(PEBS_THRESHOLD);
  if (index + size > read_store(PEBS_END)) return false;
  const Bit64u basic[] = {size << 48 | groups, ip, bit(counter), BX_CPU(0)->get_TSC()};
  for (unsigned word = 0; word < size / 8; word++) write_word(index + 8 * word, word < 4 ? basic[word] : 0);
  write_word(simrecords.ds_area + PEBS_INDEX, index + size);
  return index + size >= threshold;
}

void simrecords_branch(unsigned opcode, Bit64u from, Bit64u next, Bit64u to, bool is_user)
{
  const unsigned kind = kind_of_branch(opcode);
  const bool is_stack = lbr_select & bit(CALL_STACK);
  if (lbr_select & (bit(kind) | bit(is_user ? IN_USER : IN_KERNEL))) return;
  // Not taken, or a call that only learns its own address.
  if (to == next && (kind == CONDITIONAL || (is_stack && kind == CALL))) return;
  if (is_stack && kind == RETURN) {
    from_ips[top % DEPTH] = to_ips[top % DEPTH] = 0;
    top = (top - 1) % DEPTH;
    return;
  }
  top = (top + 1) % DEPTH;
  from_ips[top] = from;
  to_ips[top] = to;
  infos[top] = 0;
}
