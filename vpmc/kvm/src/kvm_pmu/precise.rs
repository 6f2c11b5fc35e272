//! Knows the one counter on which KVM loses a guest's precise samples.
//!
//! On Sapphire Rapids KVM asks the host for the highest precision on general counter 0
//! (`pmc_get_pebs_precise_level`), for which the host refuses a period below 128 (`glc_limit_period`).
//! KVM then leaves the counter without an event, so it never gets any nearer to its overflow.
//! It would do so for fixed counter 0 too, but PEBS there needs the adaptive kind, which no guest gets.

use vpmc::Plan;
use vpmc::registers::intel::PEBS_ENABLE;

const SAPPHIRE_RAPIDS: (u16, u8) = (6, 0x8f);
const COUNTER_0: u64 = 1;

/// The MSR whose writes must come to us, if the plan has that counter.
pub fn followed_msr(plan: &Plan) -> Option<u32> {
    // A guest with PEBS has its host's model.
    let has_pebs = (plan.counters.as_ref()).is_some_and(|it| it.registers.pebs() != 0);
    let model = (plan.identity.family, plan.identity.model);
    (has_pebs && model == SAPPHIRE_RAPIDS).then_some(PEBS_ENABLE)
}

/// Whether this value of that MSR puts samples at risk.
pub fn loses_samples(pebs_enable: u64) -> bool {
    pebs_enable & COUNTER_0 != 0
}
