//! Random register sequences must read the same on our emulator and on KVM's own PMU.
//!
//! `docs/counting.md` lists where the two differ on purpose, and the sequences avoid just those
//! places. This runs only in the lab, because real counters do not repeat exactly.

use std::fmt::Write;

use fastrand::Rng;
use system_tests::Session;

const SEEDS: std::ops::Range<u64> = 0..4;
const STEPS: usize = 500;

fn sequence(seed: u64) -> String {
    let mut random = Rng::with_seed(seed);
    let mut script = format!("wrmsr 0x834 0x400; wrmsr 0xc0010200 0; pce {}\n", seed % 2);
    for step in 0..STEPS {
        // Counter 6 does not exist, and nor do the global registers.
        let kind = random.u8(..20);
        let counter = random.u32(..if kind == 18 { 6 } else { 7 });
        let (select, value) = match counter < 4 && random.bool() {
            true => (0xc001_0000 + counter, 0xc001_0004 + counter),
            false => (0xc001_0200 + 2 * counter, 0xc001_0201 + 2 * counter),
        };
        let command = match kind {
            0..4 => {
                let event = random.choice([0xc0, 0xc2, 0xd1, 0x76]).unwrap();
                // At a fault, the handler's replaced instruction takes none of the kernel's cycles.
                let rings = random.u64(..if event == 0x76 { 2 } else { 4 }) << 16;
                let enable = u64::from(random.u8(..4) > 0) << 22;
                let reserved = random.choice([0, 0, 1 << 19, 1 << 21, 1 << 63]).unwrap();
                format!("wrmsr {select:#x} {:#x}", event | rings | enable | reserved)
            }
            4..7 => {
                let near = random
                    .choice([0, 1 << 31, 1 << 32, 1 << 48, 1 << 48])
                    .unwrap();
                format!(
                    "wrmsr {value:#x} {:#x}",
                    u64::wrapping_sub(near, random.u64(1..3000))
                )
            }
            7..9 => format!("rdmsr {select:#x}"),
            9..12 => format!("rdmsr {value:#x}"),
            12..14 => format!("rdpmc {counter}"),
            14 => format!("user-rdpmc {counter}"),
            15 => format!("spin {}", random.u32(1..2000)),
            16..18 => format!("user-spin {}", random.u32(1..2000)),
            // The counter is loaded while it is stopped, and wraps well before the next access.
            18 => format!(
                "wrmsr {select:#x} 0; wrmsr {value:#x} -{}; wrmsr {select:#x} 0x5300c2; \
                 user-spin 1000; wrmsr {select:#x} 0x4300c2; interrupts",
                random.u32(50..900)
            ),
            _ => format!("rdmsr {:#x}", 0xc000_0300 + random.u32(..3)),
        };
        let (before, last) = command.rsplit_once(';').unwrap_or(("", &command));
        writeln!(script, "{before}; {step}: {last}").unwrap();
    }
    script
}

#[test]
fn the_perf_and_kvm_backends_agree() {
    let mut session = Session::in_lab("differential", "--exact");
    for seed in SEEDS {
        for backend in ["perf", "kvm"] {
            let flags = format!("--freeze-mode guest --set vpmc.backend={backend}");
            session.bare(&format!("{backend}-{seed}"), &sequence(seed), &flags);
        }
    }
    let results = session.run();

    for seed in SEEDS {
        let [ours, theirs] =
            ["perf", "kvm"].map(|backend| results.step(&format!("{backend}-{seed}")));
        assert_eq!(
            (ours.stdout.lines().count(), ours.stderr.as_str()),
            (STEPS, "")
        );
        assert_eq!(theirs.stdout.lines().count(), STEPS, "{theirs}");
        let script = sequence(seed);
        for ((ours, theirs), command) in ours
            .stdout
            .lines()
            .zip(theirs.stdout.lines())
            .zip(script.lines().skip(1))
        {
            assert_eq!(ours, theirs, "seed {seed}, at {command}");
        }
    }
}
