//! The rules that the counters of two plans must satisfy, and the remedy for each.

use std::fmt;

use crate::plan::{INTEL_VERSION, min_general};
use crate::{
    AmdInterface, BackendKind, Backing, CounterPlan, EventCodes, Mismatch, Model, Registers,
    Remedy, Rule, Vendor,
};

/// Every way in which `target` falls short of `source`.
pub(super) fn mismatches(source: &CounterPlan, target: &CounterPlan) -> Vec<Mismatch> {
    RULES
        .iter()
        .filter_map(|rule| rule.apply(source, target))
        .collect()
}

/// A property of a plan. The order of two values says whether one can stand in for the other.
#[derive(PartialEq, PartialOrd)]
enum Value {
    Name(String),
    Number(u8),
    Ranked(u8, &'static str),
}

#[derive(Clone, Copy)]
enum Relation {
    Equal,
    AtLeast,
    /// The same, unless the source lacks the thing.
    Covers,
}

struct CounterRule {
    rule: Rule,
    subject: &'static str,
    /// `None` where the plan has no such property, which another rule then reports.
    value: fn(&CounterPlan) -> Option<Value>,
    target_is: Relation,
    remedy: fn(source: &CounterPlan, target: &CounterPlan) -> Option<Remedy>,
}

const RULES: [CounterRule; 14] = {
    use Relation::{AtLeast, Covers, Equal};
    const fn rule(
        rule: Rule,
        subject: &'static str,
        value: fn(&CounterPlan) -> Option<Value>,
        target_is: Relation,
        remedy: fn(&CounterPlan, &CounterPlan) -> Option<Remedy>,
    ) -> CounterRule {
        CounterRule {
            rule,
            subject,
            value,
            target_is,
            remedy,
        }
    }
    [
        rule(Rule::Backend, "backend", backend, Equal, other_backend),
        rule(Rule::Vendor, "vendor", vendor, Equal, portable_model),
        rule(
            Rule::EventList,
            "event list",
            event_list,
            Equal,
            portable_model,
        ),
        rule(
            Rule::GeneralCounters,
            "general counters",
            general,
            AtLeast,
            fewer_counters,
        ),
        rule(
            Rule::FixedCounter,
            "fixed counter 0 (instructions)",
            fixed::<0>,
            AtLeast,
            baseline,
        ),
        rule(
            Rule::FixedCounter,
            "fixed counter 1 (cycles)",
            fixed::<1>,
            AtLeast,
            baseline,
        ),
        rule(
            Rule::FixedCounter,
            "fixed counter 2 (reference cycles)",
            fixed::<2>,
            AtLeast,
            baseline,
        ),
        rule(
            Rule::FixedCounter,
            "fixed counter 3 (top-down slots)",
            fixed::<3>,
            AtLeast,
            no_topdown,
        ),
        rule(Rule::Width, "counter width", width, Equal, emulation),
        rule(
            Rule::Version,
            "register version",
            version,
            AtLeast,
            emulation,
        ),
        rule(
            Rule::Capability,
            "full-width writes",
            full_width_writes,
            AtLeast,
            emulation,
        ),
        rule(
            Rule::Capability,
            "off-core response",
            offcore_response,
            AtLeast,
            portable_model,
        ),
        rule(Rule::Capability, "PEBS", pebs, Covers, baseline),
        rule(Rule::Capability, "LBR", lbr, Covers, baseline),
    ]
};

impl CounterRule {
    fn apply(&self, source: &CounterPlan, target: &CounterPlan) -> Option<Mismatch> {
        // The versions of two vendors cannot be compared.
        let is_comparable = source.registers.vendor() == target.registers.vendor();
        if self.rule == Rule::Version && !is_comparable {
            return None;
        }
        let (needed, offered) = ((self.value)(source)?, (self.value)(target)?);
        let holds = match self.target_is {
            Relation::Equal => offered == needed,
            Relation::Covers => offered == needed || needed == presence(false),
            Relation::AtLeast => offered >= needed,
        };
        (!holds).then(|| Mismatch {
            rule: self.rule,
            subject: self.subject,
            source: needed.to_string(),
            target: offered.to_string(),
            remedy: (self.remedy)(source, target),
        })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Ranked(_, name) => name.fmt(f),
        }
    }
}

fn backend(plan: &CounterPlan) -> Option<Value> {
    Some(Value::Name(match plan.backend {
        BackendKind::Clock => "clock (no hardware counters)".to_owned(),
        backend => backend.to_string(),
    }))
}

fn vendor(plan: &CounterPlan) -> Option<Value> {
    Some(Value::Name(plan.registers.vendor().to_string()))
}

fn event_list(plan: &CounterPlan) -> Option<Value> {
    match &plan.codes {
        EventCodes::Native(list) => Some(Value::Name(list.clone())),
        EventCodes::Portable => None,
    }
}

/// A counter that is dead on the source stays dead, and needs nothing of the target.
fn live_general(plan: &CounterPlan) -> u8 {
    let live = plan
        .general
        .iter()
        .filter(|backing| **backing != Backing::Held)
        .count();
    u8::try_from(live).unwrap_or(u8::MAX)
}

fn general(plan: &CounterPlan) -> Option<Value> {
    Some(Value::Number(live_general(plan)))
}

fn fixed<const NUMBER: usize>(plan: &CounterPlan) -> Option<Value> {
    Some(match plan.fixed.get(NUMBER)? {
        Backing::Held => Value::Ranked(0, "unavailable"),
        Backing::Clock => Value::Ranked(1, "emulated from CPU time"),
        Backing::Hardware => Value::Ranked(2, "hardware"),
    })
}

fn width(plan: &CounterPlan) -> Option<Value> {
    Some(Value::Number(plan.width))
}

fn version(plan: &CounterPlan) -> Option<Value> {
    Some(match plan.registers {
        Registers::Intel { version, .. } => Value::Number(version),
        Registers::IntelWithRecords { .. } => Value::Number(INTEL_VERSION),
        Registers::Amd(AmdInterface::Legacy) => Value::Ranked(0, "legacy"),
        Registers::Amd(AmdInterface::Core) => Value::Ranked(1, "core"),
        Registers::Amd(AmdInterface::PerfMonV2) => Value::Ranked(2, "PerfMonV2"),
    })
}

fn presence(is_present: bool) -> Value {
    Value::Ranked(
        is_present.into(),
        if is_present { "present" } else { "absent" },
    )
}

fn full_width_writes(plan: &CounterPlan) -> Option<Value> {
    match plan.registers.without_records() {
        Registers::Intel {
            full_width_writes, ..
        } => Some(presence(full_width_writes)),
        _ => None,
    }
}

fn offcore_response(plan: &CounterPlan) -> Option<Value> {
    match plan.registers.without_records() {
        Registers::Intel {
            offcore_response, ..
        } => Some(presence(offcore_response)),
        _ => None,
    }
}

fn pebs(plan: &CounterPlan) -> Option<Value> {
    Some(format_of(plan.registers.pebs()))
}

fn lbr(plan: &CounterPlan) -> Option<Value> {
    Some(format_of(plan.registers.lbr()))
}

fn format_of(bits: u16) -> Value {
    match bits {
        0 => presence(false),
        _ => Value::Name(format!("format {bits:#x}")),
    }
}

fn other_backend(_: &CounterPlan, target: &CounterPlan) -> Option<Remedy> {
    Some(Remedy::Backend(target.backend))
}

fn portable_model(source: &CounterPlan, _: &CounterPlan) -> Option<Remedy> {
    Some(Remedy::Model(match source.registers.vendor() {
        Vendor::Intel => Model::Intel,
        Vendor::Amd => Model::Amd,
    }))
}

fn no_topdown(source: &CounterPlan, target: &CounterPlan) -> Option<Remedy> {
    match source.codes == target.codes {
        true => Some(Remedy::Model(Model::Generic)),
        false => portable_model(source, target),
    }
}

fn fewer_counters(source: &CounterPlan, target: &CounterPlan) -> Option<Remedy> {
    let least = match (source.backend, source.registers) {
        (BackendKind::Kvm, Registers::Amd(AmdInterface::Legacy | AmdInterface::Core)) => 4,
        _ => min_general(source.registers.vendor()),
    };
    Some(live_general(target))
        .filter(|offered| *offered >= least)
        .map(Remedy::GeneralCounters)
}

fn baseline(_: &CounterPlan, _: &CounterPlan) -> Option<Remedy> {
    Some(Remedy::Baseline)
}

/// Only KVM's own PMU is tied to the shape of the host's registers.
fn emulation(source: &CounterPlan, _: &CounterPlan) -> Option<Remedy> {
    (source.backend == BackendKind::Kvm).then_some(Remedy::Backend(BackendKind::Perf))
}
