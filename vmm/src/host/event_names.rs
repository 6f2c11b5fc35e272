//! A model's own event names, such as `br_inst_retired.all_branches`, from the installed perf.
//!
//! perf carries the vendors' tables, but lists only those of a PMU that it finds. So it is shown a
//! sysfs that has one, and is told which processor that is. This works for any host's model.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use vpmc::{Host, Identity};

use crate::config::is_model_specific;

const OTHER_WAY: &str = "or give a raw code such as r01c4";

/// What perf would ask of the kernel for one name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NamedEvent {
    /// In the layout of the event-select register.
    pub code: u64,
    /// The value of the further register that qualifies it, if any does.
    pub selector: u64,
    /// Why no guest can count it, if its name says so.
    pub refusal: Option<&'static str>,
}

pub struct EventNames {
    model: String,
    events: BTreeMap<String, NamedEvent>,
}

impl EventNames {
    /// Those of the host's preferred kind of core.
    pub fn of(host: &Host) -> Result<Self> {
        let model = host.event_list(host.pmus.first().and_then(|pmu| pmu.core_type));
        let listing = ask_perf(host.identity, host.pmu_name()).with_context(|| {
            format!("the event names of {model} come from perf; install it, {OTHER_WAY}")
        })?;
        let events = parse(&listing);
        ensure!(
            !events.is_empty(),
            "the installed perf has no event names for {model}; install a newer one, {OTHER_WAY}"
        );
        Ok(Self { model, events })
    }

    pub fn find(&self, name: &str) -> Result<NamedEvent> {
        let wanted = name.to_ascii_lowercase();
        if let Some(&event) = self.events.get(&wanted) {
            return Ok(event);
        }
        let nearest = (self.events.keys()).min_by_key(|it| strsim::osa_distance(it, &wanted));
        bail!(
            "pmcvm does not know the name {name}: the installed perf has none such for {}. The \
             nearest is {}; `perf list` on such a host shows them all, {OTHER_WAY}",
            self.model,
            nearest.map_or("none", String::as_str)
        )
    }
}

fn ask_perf(identity: Identity, pmu: &str) -> Result<String> {
    let sysfs = tempfile::tempdir()?;
    let device = sysfs.path().join("bus/event_source/devices").join(pmu);
    let cpus = sysfs.path().join("devices/system/cpu");
    fs::create_dir_all(device.join("format"))?;
    fs::create_dir_all(&cpus)?;
    fs::write(device.join("type"), "4\n")?;
    fs::write(device.join("cpus"), "0\n")?;
    fs::write(cpus.join("online"), "0\n")?;

    let Identity {
        vendor,
        family,
        model,
        stepping,
    } = identity;
    let vendor = vendor.cpuid_name();
    let output = Command::new("perf")
        .args(["list", "--details", "--deprecated", "pmu"])
        .env("SYSFS_PATH", sysfs.path())
        .env(
            "PERF_CPUID",
            format!("{vendor}-{family}-{model:X}-{stepping:X}"),
        )
        .output()
        .context("cannot run perf")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "`perf list` failed: {}",
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The PMU and the terms of one of this very host's events.
pub fn spelled_by_perf(name: &str) -> Option<(String, String)> {
    let output = Command::new("perf")
        .args(["list", "--details", "pmu"])
        .output()
        .ok()?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let (_, pmu, terms) = encodings(&listing).find(|it| it.0.eq_ignore_ascii_case(name))?;
    Some((pmu.into(), terms.into()))
}

/// Each name is indented by two spaces. Its description, and then its PMU and terms, follow further in.
fn encodings(listing: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    let mut name = "";
    listing.lines().filter_map(move |line| {
        let text = line.trim();
        if !line.starts_with("   ") {
            name = text.split(' ').next().unwrap_or_default();
            return None;
        }
        let (pmu, terms) = text.strip_suffix('/')?.split_once('/')?;
        terms.contains('=').then_some((name, pmu, terms))
    })
}

fn parse(listing: &str) -> BTreeMap<String, NamedEvent> {
    let of_model = encodings(listing).filter(|(name, ..)| is_model_specific(name));
    (of_model.filter_map(|(name, _, terms)| Some((name.to_ascii_lowercase(), encode(terms)?))))
        .collect()
}

/// From terms such as `event=0xc4,umask=0x11`. With an unknown one, the code would be a guess.
fn encode(terms: &str) -> Option<NamedEvent> {
    let mut event = NamedEvent::default();
    for term in terms.split(',') {
        let (key, value) = term.split_once('=')?;
        let value = match value.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok()?,
            None => value.parse().ok()?,
        };
        let (low, high) = (value & 0xff, value >> 8 & 0xff);
        match key {
            "event" => event.code |= low | high << 32,
            "umask" => event.code |= low << 8 | high << 40,
            "edge" => event.code |= low << 18,
            "inv" => event.code |= low << 23,
            "cmask" => event.code |= low << 24,
            "eq" => event.code |= low << 36,
            "offcore_rsp" => event.selector = value,
            "frontend" | "ldlat" => {
                event.selector = value;
                event.refusal =
                    Some("it needs a register of PEBS, which no guest has. Count it on the host");
            }
            "any" => {
                event.code |= low << 21;
                event.refusal = Some("it counts the core's other thread too. Count it on the host");
            }
            "period" => {}
            _ => return None,
        }
    }
    Some(event)
}

#[test]
fn old_and_new_listings_give_the_select_registers_bits() {
    let listing = "\
branch:
  a.old
       [Counts this and/or
        that/]
        cpu/event=0xc2,cmask=0x1,inv=0x1,period=0xf4243,umask=0x2/\x20
  A.Wide
        cpu_core/event=0xc4,period=400009,umask=0x111,eq=1/
  amd_high OR cpu/amd_high/
        default_core/event=0x1d0,umask=3/
  a.offcore
        cpu/event=0x2a,umask=1,offcore_rsp=0x10001/
  a.unknown
        cpu/event=1,novel=1/
";
    let events = parse(listing);
    let found = events
        .iter()
        .map(|(name, it)| (name.as_str(), it.code, it.selector));
    assert_eq!(
        Vec::from_iter(found),
        [
            ("a.offcore", 0x012a, 0x10001),
            ("a.old", 0x0180_02c2, 0),
            ("a.wide", 0x0110_0000_11c4, 0),
            ("amd_high", 0x1_0000_03d0, 0)
        ]
    );
}
