//! Every way to give `pmcvm` a file or a stream, and what to give it. The benchmark `inputs` times
//! the same cases.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use system_tests::{Output, intel_dump};

pub const MEMORY_CAP_MIB: u32 = 256;

/// What reads `input` as text, which may come from a pipe, and the status of its refusal.
pub const TEXT_READERS: [(&str, i32); 15] = [
    ("config input", 2),
    ("run input", 125),
    ("stat input -- true", 2),
    ("profile input -- true", 2),
    ("tax input -- true", 125),
    ("events input", 2),
    ("events --host input", 2),
    ("events --host host --set vpmc.baseline=input", 2),
    ("check input host", 2),
    ("check host input", 2),
    ("check host host --vm input", 2),
    ("check host host --set vpmc.baseline=input", 2),
    ("baseline host input", 2),
    ("profile vm --symbols input", 2),
    ("receive - <input", 125),
];

/// What needs `input` to be a regular file. The folder `snapshot` has it as its state.
pub const FILE_READERS: [(&str, i32); 5] = [
    ("restore snapshot", 125),
    ("check snapshot host", 2),
    ("run --kernel ./input", 125),
    ("run --kernel ./kernel --disk input", 125),
    ("run --kernel ./kernel --disk input.vmdk", 125),
];

/// A shell command for each kind of endless `input`.
pub const ENDLESS: [&str; 3] = [
    "ln -s /dev/zero input",
    "ln -s /dev/urandom input",
    "exec 5< <(yes 'key = \"value\"'); ln -s /dev/fd/5 input",
];

/// Junk of about `size` bytes, of the kinds that cost most to refuse. None is whole sectors.
pub fn junk(size: usize) -> [Vec<u8>; 6] {
    let repeated = |start: &str, part: &str| {
        let mut bytes = (start.to_owned() + &part.repeat(size / part.len())).into_bytes();
        bytes.truncate(size / 512 * 512 - 1);
        bytes
    };
    let mut noise = vec![0; size - 1];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let state = r#"{"kind":"pmcvm-snapshot","version":1,"crc32":0,"contents":["#;
    [
        noise,
        repeated("", "y\n"),
        repeated("", "c c c c c c\n"),
        repeated("{\"a\":", "["),
        repeated(state, r#"{"":0},"#),
        repeated("", "CPUID 00000000: 00000000-00000000-00000000-00000000\n"),
    ]
}

/// Puts in `folder` the good files that the commands name beside `input`.
pub fn furnish(pmcvm: &Path, folder: &Path) {
    fs::create_dir(folder.join("snapshot")).unwrap();
    symlink("input", folder.join("input.vmdk")).unwrap();
    fs::write(folder.join("host"), intel_dump(0x306f2)).unwrap();
    run_capped(pmcvm, folder, "true", "selftest --save-guest kernel").exits(0);
}

/// Runs the shell command `setup`, and then `pmcvm` under the memory cap. A hang gives status 137.
pub fn run_capped(pmcvm: &Path, folder: &Path, setup: &str, arguments: &str) -> Output {
    let cap = MEMORY_CAP_MIB << 10;
    // A snapshot's file may not be a symbolic link.
    let setup = format!("{setup}; ln -Pf input snapshot/state.json 2>/dev/null");
    let script = format!("{setup}; ulimit -v {cap}; timeout -s KILL 120 \"$0\" {arguments}; exit");
    let mut shell = Command::new("bash");
    shell.args(["-c", &script]).arg(pmcvm).current_dir(folder);
    let output = shell.env("XDG_RUNTIME_DIR", folder).output().unwrap();
    Output {
        name: format!("{setup}; pmcvm {arguments}"),
        status: output.status.code().unwrap(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

/// Asserts that it was the input that was refused, and in a few lines.
#[track_caller]
pub fn assert_refused(output: Output, status: i32) {
    let output = output.exits(status);
    let blames = |name| output.stderr.contains(name);
    assert!(
        ["input", "snapshot", "stream"].into_iter().any(blames),
        "{output}"
    );
    assert!(output.stderr.len() < 1000, "{}", output.name);
}
