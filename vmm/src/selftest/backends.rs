//! Times a counter access and a sample with each backend, so that a user can choose between them.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow};
use kvm_ioctls::Kvm;
use pmcvm_scenario::registers::{
    Counter, Event, INTERRUPT, KERNEL, LVTPC_AS_NMI, RegisterMap, USER,
};
use serde::Serialize;
use vpmc::{BackendKind, FreezeMode, Settings};

use super::guest::{Interrupted, Setup, Transcript};
use crate::config::Config;
use crate::host::{self, Local};

/// The best round counts, since whatever else the host does can only slow one down.
const ROUNDS: u64 = 3;
const ACCESSES: u64 = 200;
/// Long enough for a host that has lowered its sampling rate.
const PERIOD: u64 = 250_000;
const LOOPS: u64 = 16 * PERIOD;

#[derive(Serialize)]
pub struct BackendCost {
    pub backend: BackendKind,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Outcome {
    Measured {
        /// The mean of a read and a write of a running counter.
        access_ns: u64,
        /// With a handler that makes the accesses that Linux's does.
        sample_ns: u64,
    },
    Unavailable {
        unavailable: String,
    },
}

/// Fails only if the user interrupts it.
pub fn measure_all(kvm: &Kvm, mut config: Config, settings: &Settings) -> Result<Vec<BackendCost>> {
    let backends = [
        (BackendKind::Perf, FreezeMode::Hybrid),
        (BackendKind::Kvm, FreezeMode::Guest),
        (BackendKind::Clock, FreezeMode::Hybrid),
    ];
    let measure = |(backend, mode)| {
        let varied = config.counters.insert(settings.clone());
        (varied.backend, varied.freeze_mode) = (backend, mode);
        let outcome = match measure(kvm, &config, backend) {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            outcome => outcome.unwrap_or_else(|error| Outcome::Unavailable {
                unavailable: format!("{error:#}"),
            }),
        };
        Ok(BackendCost { backend, outcome })
    };
    backends.into_iter().map(measure).collect()
}

fn measure(kvm: &Kvm, config: &Config, backend: BackendKind) -> Result<Outcome> {
    let plan = host::survey_for(&Local, Some(backend))?.plan(config)?;
    let map = super::register_map(&plan)?;
    let counter = (map.counters.iter().find(|it| it.can_count(Event::Cycles)))
        .context("the host holds every counter")?;
    let setup = Setup {
        kvm,
        plan: &plan,
        host_cpus: &host::cpus_for(config, &plan)?,
    };
    let transcript = setup.run(&script(&map, counter), false)?;
    match &transcript.trouble {
        Some(trouble) => Err(anyhow!("the test guest failed: {trouble}")),
        None => costs(&transcript).context("the test guest got no overflow interrupt"),
    }
}

fn script(map: &RegisterMap, counter: &Counter) -> String {
    let (msr, operand) = (counter.value_msr, counter.rdpmc_operand);
    let start = match counter.can_count(Event::Instructions) {
        true => counter.start(Event::Instructions, USER | INTERRUPT),
        false => counter.start(Event::Cycles, USER | KERNEL | INTERRUPT),
    };
    let handler = [
        map.enable_all(false),
        map.read_status(),
        map.acknowledge_all(),
        Some("reload".into()),
        Some(LVTPC_AS_NMI.into()),
        map.enable_all(true),
    ];
    let handler = Vec::from_iter(handler.into_iter().flatten());
    let stop = counter.stop();
    // The first RDPMC faults, which must not happen in the handler.
    let mut script = format!(
        "bind 0 {msr} {operand}; open 0 0 0; read 0; {LVTPC_AS_NMI}; {}\non-interrupt {}; {}\n",
        map.enable_all(true).unwrap_or_default(),
        handler.len(),
        handler.join("; ")
    );
    // As Linux does, it stops a counter to give it a new period. KVM would otherwise keep the old one.
    for n in 0..ROUNDS {
        let _ = writeln!(
            script,
            "open 0 0 0; {start}; start{n}: tsc; repeat {ACCESSES} 2; rdmsr {msr}; wrmsr {msr} 0\n\
             accessed{n}: tsc; user-spin {LOOPS}; spun{n}: tsc; {stop}\n\
             open 0 {PERIOD} 1000; {start}; opened{n}: tsc; user-spin {LOOPS}; sampled{n}: tsc\n\
             {stop}; close 0; samples{n}: samples 0"
        );
    }
    script
}

fn costs(transcript: &Transcript) -> Option<Outcome> {
    let answer = |label: &str, round| *transcript.answers.get(&format!("{label}{round}"))?;
    let ticks = |from, to, round| answer(to, round)?.checked_sub(answer(from, round)?);
    let best = |of: &dyn Fn(u64) -> Option<u64>| (0..ROUNDS).filter_map(of).min();
    let nanos = |ticks: u64| (ticks * 1_000_000).checked_div(transcript.tsc_khz.into());

    let loop_alone = best(&|round| ticks("accessed", "spun", round))?;
    let sample = best(&|round| {
        let extra = ticks("opened", "sampled", round)?.saturating_sub(loop_alone);
        extra.checked_div(answer("samples", round)?)
    });
    Some(Outcome::Measured {
        access_ns: nanos(best(&|round| ticks("start", "accessed", round))? / (2 * ACCESSES))?,
        sample_ns: nanos(sample?)?,
    })
}
