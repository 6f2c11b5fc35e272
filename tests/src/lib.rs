//! Runs `pmcvm` on a host with KVM and counters: this machine if it is one, or else the lab.
//!
//! Booting is slow, so a [`Session`] is a list of steps for one boot of the host, a [`Guest`] is a
//! list of checks for one boot of a guest, and tests assert on what those left behind.

mod cpu;
mod guest;
mod output;
mod session;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

pub use cpu::{Cpu, LAB_CPU};
pub use guest::Guest;
pub use output::{Output, assert_near};
pub use session::{Results, Session};

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The program under test: the release build, unless `PMCVM` names another.
pub static PMCVM: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("PMCVM").map_or_else(|| release_build(&[], "pmcvm"), PathBuf::from)
});

/// Runs `cargo build --release` with these further arguments, and gives one program's path.
pub fn release_build(arguments: &[&str], program: &str) -> PathBuf {
    let build = "build --quiet --release --locked --target-dir=target";
    let mut cargo = Command::new(env!("CARGO"));
    run(cargo.args(build.split(' ')).args(arguments));
    root().join("target/release").join(program)
}

/// Whether this machine has no KVM with counters, so that the lab and its meter stand in for it.
pub static IN_LAB: LazyLock<bool> = LazyLock::new(|| {
    let mut check = Command::new(root().join("scripts/lib/has-counters"));
    !check.arg(&*PMCVM).status().unwrap().success()
});

/// With this variable set, `latest` stands in for Debian 12's kernels and for its perf: as the lab's
/// host, unless a session names another, and as each guest.
pub const USE_LATEST: &str = "PMCVM_TEST_LATEST";

/// Names the lab's processor for each session that does not choose its own.
pub const USE_CPU: &str = "PMCVM_TEST_CPU";

fn uses_latest() -> bool {
    std::env::var_os(USE_LATEST).is_some()
}

fn kernel_for(version: &str) -> &str {
    match version {
        "6.1" | "6.12" if uses_latest() => "latest",
        "6.1-cloud" | "6.12-cloud" if uses_latest() => "latest-cloud",
        other => other,
    }
}

/// Runs a command in the checkout, and returns what it printed. It must succeed.
pub fn run(command: &mut Command) -> String {
    let command = command.current_dir(root()).stderr(Stdio::inherit());
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", output.status);
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// The folder of one of Debian's kernels: `5.10`, `6.1`, `6.12` or `latest`, or one with `-cloud`.
pub fn debian_kernel(version: &str) -> PathBuf {
    run(Command::new(root().join("guest-images/debian-kernel")).arg(kernel_for(version))).into()
}

/// The folder of the disks that `tests/guest/debian-disk` builds. Their firmware is installed too.
pub fn debian_disks() -> PathBuf {
    install_packages(&["seabios", "ovmf"]);
    run(&mut Command::new(root().join("tests/guest/debian-disk"))).into()
}

/// Installs those of these Debian packages that are missing.
pub fn install_packages(names: &[&str]) {
    let script = r#"source scripts/lib/common.sh && install_packages "$@""#;
    run(Command::new("bash")
        .args(["-c", script, "install"])
        .args(names));
}

/// The CPUID dump of an Intel processor with this signature and eight general counters.
pub fn intel_dump(signature: u32) -> String {
    format!(
        "CPUID 00000000: 0000000A-756E6547-6C65746E-49656E69\n\
         CPUID 00000001: {signature:08X}-00000000-00982201-078BFBFF\n\
         CPUID 00000007: 00000000-00000000-00000000-00000000\n\
         CPUID 0000000A: 08300805-00000000-0000000F-00008604\n\
         CPUID 80000000: 80000001-00000000-00000000-00000000\n\
         CPUID 80000001: 00000000-00000000-00000001-28100800\n"
    )
}
