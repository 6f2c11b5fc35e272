//! From one frame's registers to its caller's. What the copy of the stack lacks stays unknown.

use gimli::{
    CfaRule, Encoding, EvaluationResult, Format, Location, Register, RegisterRule,
    UnwindExpression, Value,
};

use super::eh_frame::{Rule, Section};
use crate::profiler::sample::{IP, Registers, SP, Stretch};

/// RBX, RBP and R12 to R15, which a function leaves as it found them unless it has a rule.
const PRESERVED: [usize; 6] = [3, 6, 12, 13, 14, 15];
const MOST_OPERATIONS: u32 = 64;
const ENCODING: Encoding = Encoding {
    address_size: 8,
    format: Format::Dwarf32,
    version: 1,
};

pub enum Step {
    Caller,
    End,
}

pub struct Frame<'a> {
    pub registers: &'a Registers,
    pub stack: &'a [Stretch],
    /// Where the rule's expressions are.
    pub section: Section<'a>,
}

impl Frame<'_> {
    pub fn step(&self, rule: &Rule, caller: &mut Registers) -> Option<Step> {
        if rule.is_first {
            return Some(Step::End);
        }
        let top = match rule.frame_address {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.register(register)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => self.evaluate(expression, None)?,
        };
        caller.fill(None);
        for number in PRESERVED {
            caller[number] = self.registers[number];
        }
        caller[SP] = Some(top);
        for (register, rule) in &rule.registers {
            if let Some(value) = caller.get_mut(usize::from(register.0)) {
                *value = self.recover(*register, rule, top);
            }
        }
        Some(match caller[IP]? {
            0 => Step::End,
            _ => Step::Caller,
        })
    }

    fn recover(&self, register: Register, rule: &RegisterRule<usize>, top: u64) -> Option<u64> {
        match *rule {
            RegisterRule::SameValue => self.register(register),
            RegisterRule::Register(other) => self.register(other),
            RegisterRule::Offset(offset) => self.word(top.wrapping_add_signed(offset)),
            RegisterRule::ValOffset(offset) => Some(top.wrapping_add_signed(offset)),
            RegisterRule::Expression(it) => self.word(self.evaluate(it, Some(top))?),
            RegisterRule::ValExpression(it) => self.evaluate(it, Some(top)),
            _ => None,
        }
    }

    /// Signal frames, the PLT and functions that realign their stack need this.
    fn evaluate(&self, expression: UnwindExpression<usize>, top: Option<u64>) -> Option<u64> {
        let mut run = expression.get(&self.section).ok()?.evaluation(ENCODING);
        run.set_max_iterations(MOST_OPERATIONS);
        top.into_iter().for_each(|it| run.set_initial_value(it));
        let mut state = run.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    run.resume_with_register(Value::Generic(self.register(register)?))
                }
                EvaluationResult::RequiresMemory {
                    address, size: 8, ..
                } => run.resume_with_memory(Value::Generic(self.word(address)?)),
                _ => return None,
            };
        }
        match run.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }

    fn register(&self, register: Register) -> Option<u64> {
        *self.registers.get(usize::from(register.0))?
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.stack.iter().find_map(|part| {
            let offset = usize::try_from(address.checked_sub(part.address)?).ok()?;
            Some(u64::from_le_bytes(
                *part.bytes.get(offset..)?.first_chunk()?,
            ))
        })
    }
}
