//! Host events as perf spells them, such as `cycles:k` or `uncore_imc/cas_count_read/`.
//!
//! Each PMU describes its terms and its named events in sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use vpmc::perf_event::{self, sys};

use super::counters::HostCounters;
use super::event_names::spelled_by_perf;
use crate::config::cpu_list;
use crate::profiler::host_events::{HostEvent, Part};
use crate::profiler::perf::Scope;
use crate::profiler::protocol::EventCode;

const DEVICES: &str = "/sys/bus/event_source/devices";
/// In the order of their numbers.
const SOFTWARE_EVENTS: [&[&str]; 7] = [
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
];

/// Each of `lists` has events between commas.
pub fn events(lists: &[String], guest: Option<&vpmc::CounterPlan>) -> Result<Vec<HostEvent>> {
    let of_core = |name: &str| HostCounters::event_for(name, guest);
    let parse =
        |name: &str| parse(DEVICES.as_ref(), name, &of_core).with_context(|| format!("-e {name}"));
    lists
        .iter()
        .flat_map(|list| split(list))
        .map(parse)
        .collect()
}

/// A comma between a PMU's slashes separates its terms.
fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let names = list.split(move |letter| {
        is_inside ^= letter == '/';
        letter == ',' && !is_inside
    });
    names.map(str::trim)
}

fn parse(
    devices: &Path,
    name: &str,
    of_core: &dyn Fn(&str) -> Result<EventCode>,
) -> Result<HostEvent> {
    let mut event = HostEvent {
        name: name.into(),
        parts: Vec::new(),
        scale: 1.0,
        unit: None,
    };
    let modifiers = match Vec::from_iter(name.split('/'))[..] {
        [pmu, terms, modifiers] => {
            add_parts(&mut event, &matching(devices, pmu)?, terms)?;
            modifiers.trim_start_matches(':')
        }
        [whole] => {
            let (bare, modifiers) = whole.split_once(':').unwrap_or((whole, ""));
            add_named(&mut event, devices, &bare.to_ascii_lowercase(), of_core)?;
            modifiers
        }
        _ => bail!("expected a name, or terms between two slashes as in `msr/tsc/`"),
    };
    ensure!(
        modifiers.chars().all(|it| "ukGH".contains(it)),
        "the modifiers {modifiers:?} are not all known; use u, k, G and H"
    );
    let excludes = |this, other| (!modifiers.contains(this) && modifiers.contains(other)).into();
    for Part { attributes, .. } in &mut event.parts {
        attributes.set_exclude_user(excludes('u', 'k'));
        attributes.set_exclude_kernel(excludes('k', 'u'));
        attributes.set_exclude_guest(excludes('G', 'H'));
        attributes.set_exclude_host(excludes('H', 'G'));
    }
    Ok(event)
}

fn add_named(
    event: &mut HostEvent,
    devices: &Path,
    name: &str,
    of_core: &dyn Fn(&str) -> Result<EventCode>,
) -> Result<()> {
    let software = (0..)
        .zip(SOFTWARE_EVENTS)
        .find(|(_, names)| names.contains(&name));
    let code = software.map(|(config, _)| EventCode {
        kind: sys::PERF_TYPE_SOFTWARE,
        config,
        selector: 0,
    });
    event.unit = code.filter(|it| it.config < 2).map(|_| "ns".into());
    let failure = match code.map_or_else(|| of_core(name), Ok) {
        Ok(code) => {
            event.parts.push(Part {
                attributes: Scope::ALL.attributes(code),
                cpus: Vec::new(),
            });
            return Ok(());
        }
        Err(failure) => failure,
    };
    // An uncore event is named by its PMU, or else by perf's tables.
    let mut pmus = all(devices)?;
    pmus.retain(|it| it.join("cpumask").exists() && it.join("events").join(name).is_file());
    if !pmus.is_empty() {
        return add_parts(event, &pmus, name);
    }
    let (pmu, terms) = spelled_by_perf(name).ok_or(failure)?;
    // perf names the first of several that are alike.
    let family = pmu
        .trim_end_matches(|it: char| it.is_ascii_digit())
        .strip_suffix('_');
    add_parts(event, &matching(devices, family.unwrap_or(&pmu))?, &terms)
}

fn all(devices: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(devices).context("this host's kernel has no perf events")?;
    let mut all = Vec::from_iter(entries.flatten().map(|it| it.path()));
    all.sort();
    Ok(all)
}

/// `imc`, `uncore_imc` and `uncore_imc_*` all stand for `uncore_imc_0`, `uncore_imc_1` and so on.
fn matching(devices: &Path, wanted: &str) -> Result<Vec<PathBuf>> {
    let name = |path: &PathBuf| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let is_it = |name: &str| match wanted.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => (name.strip_prefix(wanted)).is_some_and(|rest| {
            rest.is_empty()
                || rest
                    .strip_prefix('_')
                    .is_some_and(|it| it.parse::<u32>().is_ok())
        }),
    };
    let (found, others): (Vec<_>, _) = (all(devices)?.into_iter())
        .partition(|it| is_it(&name(it)) || is_it(name(it).trim_start_matches("uncore_")));
    ensure!(
        !found.is_empty(),
        "this host has no PMU called {wanted}; it has {}",
        Vec::from_iter(others.iter().map(name)).join(", ")
    );
    Ok(found)
}

fn add_parts(event: &mut HostEvent, pmus: &[PathBuf], terms: &str) -> Result<()> {
    for pmu in pmus {
        let read = |file: &str| {
            fs::read_to_string(pmu.join(file))
                .ok()
                .map(|it| it.trim().to_owned())
        };
        let mut attributes = perf_event::attributes();
        attributes.type_ = read("type")
            .and_then(|it| it.parse().ok())
            .context("its PMU has no type")?;
        ensure!(
            !terms.trim().is_empty(),
            "it has no terms; `perf list` shows the PMU's events"
        );
        for term in terms.split(',').map(str::trim) {
            let named = |suffix| read(&format!("events/{}{suffix}", term.to_ascii_lowercase()));
            let Some(its_terms) = named("") else {
                set_term(&mut attributes, term, &read)?;
                continue;
            };
            ensure!(
                named(".snapshot").is_none(),
                "{term} is a level, and not a count; read it with perf"
            );
            event.scale = named(".scale").map_or(Ok(1.0), |it| it.parse())?;
            event.unit = named(".unit");
            // The user must give those, as further terms.
            for term in its_terms.split(',') {
                match term.strip_suffix("=?") {
                    Some(key) => ensure!(
                        terms.contains(&format!("{key}=")),
                        "it needs a value for {key}"
                    ),
                    None => set_term(&mut attributes, term, &read)?,
                }
            }
        }
        let cpus = read("cpumask").map(|it| cpu_list(&it)).transpose();
        let cpus = cpus.map_err(anyhow::Error::msg)?.unwrap_or_default();
        event.parts.push(Part { attributes, cpus });
    }
    Ok(())
}

/// A term's format, such as `config:0-7,32-35`, says which bits take its value, lowest first.
fn set_term(
    attributes: &mut sys::perf_event_attr,
    term: &str,
    read: &dyn Fn(&str) -> Option<String>,
) -> Result<()> {
    let (key, text) = term
        .split_once('=')
        .map_or((term, "1"), |it| (it.0.trim(), it.1.trim()));
    let format = match key {
        "period" => return Ok(()),
        "config" | "config1" | "config2" => format!("{key}:0-63"),
        _ => read(&format!("format/{key}")).with_context(|| {
            format!("its PMU has no event or term called {key}; `perf list` shows them")
        })?,
    };
    let value = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let mut value = value.with_context(|| format!("{key} is {text:?}, and must be a number"))?;
    let (field, bits) = match format.split_once(':') {
        Some(("config", bits)) => (&mut attributes.config, bits),
        Some(("config1", bits)) => (&mut attributes.config1, bits),
        Some(("config2", bits)) => (&mut attributes.config2, bits),
        _ => bail!("pmcvm cannot set {key}, whose format is {format}; count the event with perf"),
    };
    for bit in cpu_list(bits)
        .map_err(anyhow::Error::msg)?
        .into_iter()
        .filter(|&it| it < 64)
    {
        *field = *field & !(1 << bit) | (value & 1) << bit;
        value >>= 1;
    }
    ensure!(
        value == 0,
        "{key} is {text}, which does not fit in its bits, {bits}"
    );
    Ok(())
}

#[cfg(test)]
#[path = "pmus_test.rs"]
mod tests;
