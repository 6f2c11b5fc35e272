//! What `pmcvm profile` prints.

use serde_json::json;

use super::report::{cells, count, figures, percent};
use crate::profiler::formats::Caption;
use crate::profiler::ranking::{Detail, Member};
use crate::profiler::record::Profile;
use crate::profiler::recording::{GUEST_USER, Grouping, HYPERVISOR, Layer, Recording};

const LISTED_ROWS: usize = 20;
const LONGEST_LISTED_NAME: usize = 70;
const NOTABLE_SHARE: f64 = 0.03;

pub fn as_json(name: &str, event: &str, caption: &Caption, profile: &Profile) -> serde_json::Value {
    let recording = &profile.recording;
    let all = recording.functions(Detail::All);
    let within = |layer, parent| {
        Vec::from_iter(
            all.iter()
                .filter(|it| it.layer == layer && it.name != parent),
        )
    };
    json!({
        "name": name,
        "event": event,
        "frequency": caption.hertz,
        "seconds": profile.duration.as_secs_f64(),
        "samples": recording.count(|_| true),
        "lost": recording.count(|layer| layer == Layer::Lost),
        "functions": recording.functions(Detail::GuestKernel),
        "user_functions": within(Layer::GuestUser, GUEST_USER),
        "hypervisor_functions": within(Layer::Hypervisor, HYPERVISOR),
        "processes": recording.members(false),
        "threads": recording.members(true),
        "warnings": profile.warnings,
    })
}

pub fn as_table(caption: &Caption, profile: &Profile) -> String {
    let (recording, shares) = (&profile.recording, profile.recording.shares());
    let note = match shares.hypervisor >= NOTABLE_SHARE && caption.event.is_none() {
        true => {
            "\n\nThe clock cannot interrupt all of KVM, so it understates the hypervisor.\n\
             -e cycles sees nearly all of that, and `pmcvm tax` counts it."
        }
        false => "",
    };
    let table = match caption.grouping {
        Grouping::Function => functions(recording),
        Grouping::Process => members("process", "PID", recording.members(false)),
        Grouping::Thread => members("thread", "PID/TID", recording.members(true)),
    };
    format!(
        "{}: {} samples in {:.2} s\n{GUEST_USER} {}, guest kernel {}, {HYPERVISOR} {}\n\n{table}{note}",
        caption.title,
        count(shares.samples),
        profile.duration.as_secs_f64(),
        percent(shares.guest_user),
        percent(shares.guest_kernel),
        percent(shares.hypervisor),
    )
}

fn functions(recording: &Recording) -> String {
    let functions = recording.functions(Detail::Guest).into_iter();
    let rows = (functions.filter(|it| it.samples > 0).take(LISTED_ROWS)).map(|it| {
        let place = match it.layer {
            Layer::GuestKernel => "kernel",
            Layer::Hypervisor => "host",
            _ => it.file.unwrap_or_default(),
        };
        let name = match it.name.len() > LONGEST_LISTED_NAME {
            true => format!("{:.1$}...", it.name, LONGEST_LISTED_NAME - 3),
            false => it.name.into(),
        };
        vec![
            name,
            place.into(),
            percent(it.share),
            percent(it.total_share),
            count(it.samples),
        ]
    });
    let header = cells(["function", "in", "self", "total", "samples"]);
    figures(2, [header].into_iter().chain(rows))
}

fn members(kind: &str, number: &str, all: Vec<Member>) -> String {
    let rows = all.into_iter().take(LISTED_ROWS).map(
        |Member {
             name,
             pid,
             tid,
             shares: it,
         }| {
            let number = tid.map_or(pid.to_string(), |tid| format!("{pid}/{tid}"));
            let shares = [it.share, it.guest_user, it.guest_kernel, it.hypervisor].map(percent);
            [&[name, number][..], &shares, &[count(it.samples)]].concat()
        },
    );
    let header = cells([
        kind,
        number,
        "total",
        "user",
        "kernel",
        "hypervisor",
        "samples",
    ]);
    figures(1, [header].into_iter().chain(rows))
}
