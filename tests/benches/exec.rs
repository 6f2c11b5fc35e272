//! `pmcvm exec NAME -- true` beside `pmcvm run -- true`. Times are the lab's, where an instruction
//! takes a nanosecond.

use system_tests::{Session, debian_kernel};

const LARGEST_SHARE_OF_RUN: f64 = 0.05;
const KERNELS: [&str; 2] = ["6.1-cloud", "6.12"];

/// The lab's host works harder for one of this machine's files than for one in memory. So they are first
/// copied there, which `touch` does in the lab's overlay. A guest that has used many files has more to check.
const FUNCTIONS: &str = r#"
cd /srv; export XDG_CACHE_HOME=/run/cache
mkdir many; (cd many; seq 2000 | xargs touch)
timed() {
    local start=${EPOCHREALTIME/./} n
    for ((n = 0; n < $2; n++)); do "${@:3}" || return; done
    echo "$1=$(( (${EPOCHREALTIME/./} - start) / $2 ))"
}
compare() {
    touch -c "$1" "${1%/*}"/lib/modules/*/{modules.*,kernel/{fs/{fuse,overlayfs},drivers/{virtio,char}}/*.ko*}
    touch -c /bin/true /etc/ld.so.cache /lib64/* $(ldd "$(command -v pmcvm)" | grep -o '/[^ ]*')
    pmcvm run --kernel "$1" -- /bin/true && timed run 1 pmcvm run --kernel "$1" -- /bin/true &&
        pmcvm start dev --kernel "$1" && timed first 1 pmcvm exec dev -- /bin/true &&
        timed exec 10 pmcvm exec dev -- /bin/true && pmcvm exec dev -- du many >/dev/null &&
        timed used 10 pmcvm exec dev -- /bin/true && pmcvm shutdown dev
}
"#;

#[test]
fn a_trivial_command() {
    let mut session = Session::in_lab("exec-time", "--exact");
    session.step("functions", FUNCTIONS);
    for version in KERNELS {
        let image = debian_kernel(version).join("vmlinuz");
        session.step(version, &format!("compare {image:?}"));
    }
    let results = session.run();

    println!("kernel      run ms  exec ms  share  first exec ms  after 2,000 files ms");
    let met = KERNELS.map(|version| {
        let output = results.step(version).exits(0);
        let [run, exec, first, used] =
            ["run", "exec", "first", "used"].map(|name| output.value(name) as f64 / 1000.0);
        let share = exec / run;
        println!("{version:10}  {run:6.0}  {exec:7.1}  {share:5.3}  {first:13.1}  {used:20.1}");
        share <= LARGEST_SHARE_OF_RUN
    });
    assert!(
        !met.contains(&false),
        "the target is {LARGEST_SHARE_OF_RUN}"
    );
}
