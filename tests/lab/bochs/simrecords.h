// PEBS and the LBR, which a host with one CPU has if SIMPMU_PRECISE is set.
// SPDX-License-Identifier: LGPL-2.1-or-later
#ifndef SIMRECORDS_H
#define SIMRECORDS_H

struct SimRecords {
  bool has_pebs, has_lbr;
  Bit64u pebs_enable, ds_area, pebs_data_cfg;
  Bit64u debugctl;
};

extern SimRecords simrecords;

enum : Bit64u { DEBUGCTL_LBR = 1 << 0, DEBUGCTL_FREEZE_LBR = 1 << 11 };

// The register at this number, if the model has it.
Bit64u *simrecords_msr(Bit32u msr);
// Adds a PEBS record and gives the counter's new value. Returns whether the buffer's threshold is reached.
// It may fault or exit, and can then be called again.
bool simrecords_assist(unsigned counter, bool is_adaptive, Bit64u ip, Bit64u *reload);
// For a branch that has retired. The instruction after it is at `next`.
void simrecords_branch(unsigned opcode, Bit64u from, Bit64u next, Bit64u to, bool is_user);

#endif
