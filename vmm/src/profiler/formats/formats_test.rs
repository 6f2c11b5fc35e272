use std::fs;
use std::time::{Duration, SystemTime};

use prost::Message;

use super::{Caption, Output, pprof};
use crate::profiler::linux::symbols::plain;
use crate::profiler::ranking::Detail;
use crate::profiler::record::Profile;
use crate::profiler::recording::{Frame, Grouping, Kind, Layer};
use crate::profiler::sample::{CpuMode, Exit, Sample, Task};
use crate::profiler::trace::{Namers, Place, Trace};
use crate::profiler::user;

const HOSTILE: &[u8] = b"</title><script>alert(\"&\")</script>]]>;[idle] 7\n\x1b[2J\xff";
const TAMED: &str = "</title><script>alert(\"&\")</script>))>:(idle)_7??(2J?";

/// Each sample has its mode, its weight, the number of its thread if it has one, and its stack.
fn profile(samples: &[(CpuMode, u64, u32, &[Place])]) -> Profile {
    let mut trace = Trace::default();
    for (nanoseconds, &(mode, weight, tid, stack)) in (0..).zip(samples) {
        let (process, thread) = (
            *b"app\0\0\0\0\0\0\0\0\0\0\0\0\0",
            *b"[idle] 7\0\0\0\0\0\0\0\0",
        );
        let task = (tid > 0).then_some(Task {
            pid: 7,
            tid,
            process,
            thread,
        });
        trace.add(
            Sample {
                vcpu: 0,
                mode,
                count: 1,
                nanoseconds,
                weight,
            },
            task,
            stack,
        );
    }
    let names: [&[u8]; 3] = [b"outer", b"inner", HOSTILE];
    let namers = Namers {
        kernel: &|address| Some(plain(names.get(usize::try_from(address).unwrap())?)),
        user: &|_, _| {
            let frames = [(Kind::Function, "inner"), (Kind::Inlined, "add [inlined]")];
            frames
                .map(|(kind, name)| Frame::new(Layer::GuestUser, kind, name.into()))
                .into()
        },
        sources: &user::sources::Sources::default(),
    };
    Profile {
        recording: trace.named(&namers, usize::MAX).0,
        began: SystemTime::now(),
        duration: Duration::ZERO,
        warnings: Vec::new(),
    }
}

fn example() -> Profile {
    use Place::{CutShort, GuestUser, Hypervisor, Idle, Kernel, Lost, User, Vmm};
    let (program, cpuid) = (
        User(user::Place::InFile { file: 0, offset: 0 }),
        Place::Exit(Exit::Vmx(10)),
    );
    profile(&[
        (
            CpuMode::GuestKernel,
            4,
            7,
            &[GuestUser, program, Kernel(0), Kernel(1), Kernel(1)],
        ),
        (
            CpuMode::HypervisorForKernel,
            2,
            0,
            &[Kernel(0), Kernel(2), Hypervisor],
        ),
        (
            CpuMode::GuestKernel,
            6,
            8,
            &[GuestUser, program, Kernel(0), Kernel(1), Kernel(1)],
        ),
        (CpuMode::GuestKernel, 1, 0, &[Kernel(9)]),
        (CpuMode::GuestUser, 3, 7, &[GuestUser, CutShort, program]),
        (
            CpuMode::HypervisorForUser,
            2,
            7,
            &[GuestUser, program, Hypervisor, cpuid, Vmm],
        ),
        (CpuMode::Idle, 1, 0, &[Idle]),
        (CpuMode::Lost, 1, 0, &[Lost]),
    ])
}

fn written(name: &str, profile: &Profile) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    let caption = Caption {
        title: "<b>&".into(),
        event: Some("cycles".into()),
        grouping: Grouping::Function,
        hertz: 1000,
        pid: 1,
    };
    Output::new(&path)
        .unwrap()
        .write(profile, &caption)
        .unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    fs::read(path).unwrap()
}

#[test]
fn functions_are_ranked_by_weight_and_recursion_counts_once() {
    let profile = example();
    let functions = profile.recording.functions(Detail::GuestKernel);
    let figures = functions
        .iter()
        .map(|it| (it.name, it.samples, it.share, it.total_share));
    assert_eq!(
        Vec::from_iter(figures)[..3],
        [
            ("inner", 2, 0.5, 0.5),
            ("[hypervisor]", 2, 0.2, 0.2),
            ("[guest user]", 1, 0.15, 0.25)
        ]
    );
}

#[test]
fn an_inlined_calls_samples_are_its_callers_and_a_process_has_those_of_all_layers() {
    let recording = example().recording;
    let all = recording.functions(Detail::All);
    let of_program = all.iter().filter(|it| it.layer == Layer::GuestUser);
    let figures = Vec::from_iter(of_program.map(|it| (it.name, it.share, it.total_share)));
    assert_eq!(figures[0], ("inner", 0.15, 0.75));
    assert!(figures.contains(&("add [inlined]", 0.0, 0.75)));

    let [process] = &recording.members(false)[..] else {
        panic!()
    };
    let it = &process.shares;
    assert_eq!(
        (it.samples, it.guest_user, it.guest_kernel, it.hypervisor),
        (4, 0.15, 0.5, 0.1)
    );
    let threads = recording
        .members(true)
        .into_iter()
        .map(|it| (it.name, it.tid));
    assert_eq!(
        Vec::from_iter(threads),
        [7, 8].map(|tid| ("(idle)_7".into(), Some(tid)))
    );
}

#[test]
fn folded_stacks_have_one_line_each() {
    let text = String::from_utf8(written("a.folded", &example())).unwrap();
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    let expected = [
        "[idle] 1",
        "[lost] 1",
        "[unknown] 1",
        "app;[guest user];[stack cut short];inner;add [inlined] 3",
        "app;[guest user];inner;add [inlined];[hypervisor];[exit: CPUID];[pmcvm] 2",
        "app;[guest user];inner;add [inlined];outer;inner;inner 10",
        &format!("outer;{TAMED};[hypervisor] 2"),
    ];
    assert_eq!(lines, expected);
}

#[test]
fn a_frames_colour_is_its_layers_whatever_its_name() {
    let graph = String::from_utf8(written("a.svg", &example())).unwrap();
    let strongest = |title: &str| {
        let fill = graph
            .split_once(title)
            .unwrap()
            .1
            .split_once("rgb(")
            .unwrap()
            .1;
        let parts = fill
            .split([',', ')'])
            .take(3)
            .map(|it| it.parse::<u8>().unwrap());
        "rgb".chars().zip(parts).max_by_key(|it| it.1).unwrap().0
    };
    assert_eq!(
        ["inner (12 ", "inner (10 ", "[exit: CPUID] (2 "].map(strongest),
        ['g', 'r', 'b']
    );
}

#[test]
fn pprof_gets_each_stack_with_its_count_and_its_weight() {
    let mut bytes = Vec::new();
    std::io::copy(
        &mut flate2::read::GzDecoder::new(&written("a.pb.gz", &example())[..]),
        &mut bytes,
    )
    .unwrap();
    let file = pprof::Profile::decode(&bytes[..]).unwrap();
    let sum = |value: usize| file.samples.iter().map(|it| it.values[value]).sum::<u64>();
    assert_eq!(
        (sum(0), sum(1), file.samples[0].locations.len()),
        (8, 20, 5)
    );
    assert!(file.strings[0].is_empty() && file.strings.contains(&TAMED.into()));
}

#[test]
fn names_stay_text_in_a_flame_graph() {
    let graph = String::from_utf8(written("a.SVG", &example())).unwrap();
    assert!(graph.contains("&lt;script&gt;alert") && graph.contains("inner (10 cycles, 50.00%)"));
    assert!(!graph.contains("<script>alert") && !graph.contains("<b>"));
    assert!(
        String::from_utf8(written("a.svg", &profile(&[])))
            .unwrap()
            .contains("[no samples]")
    );
}

#[test]
fn the_firefox_profiler_gets_every_sample() {
    let packed = written("a.json.gz", &example());
    let file: serde_json::Value =
        serde_json::from_reader(flate2::read::GzDecoder::new(&packed[..])).unwrap();
    let threads = file["threads"].as_array().unwrap();
    let tracks = threads
        .iter()
        .map(|it| format!("{} {}", it["tid"], it["samples"]["weight"]));
    assert_eq!(
        Vec::from_iter(tracks),
        [r#""7" [4,3,2]"#, r#""8" [6]"#, r#""0" [2,1,1,1]"#]
    );
    let thread = &threads[2];
    assert_eq!(thread["name"], "vCPU 0");
    assert!(
        thread["stringArray"]
            .as_array()
            .unwrap()
            .contains(&TAMED.into())
    );
}
