//! Shell steps for one boot of the host.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use crate::{Cpu, Guest, IN_LAB, Output, PMCVM, USE_CPU, root, run, uses_latest};

/// Self-tests of ciphers and of an entropy source take seconds under emulation.
const KERNEL_ARGS: &str = "loglevel=1 cryptomgr.notests initcall_blacklist=jent_mod_init";
const LAB_TIME_LIMIT: u64 = 1500;

/// Its files are in `target/system-tests/NAME`, and stay there to be looked at.
pub struct Session {
    folder: PathBuf,
    /// `None` on a real host.
    lab_options: Option<Vec<String>>,
    cpu: Cpu,
    script: String,
    time_limit: u64,
}

impl Session {
    /// On this machine if it has counters, or else in the lab with `--exact`.
    pub fn new(name: &str) -> Self {
        let mut session = Self::in_lab(name, "--exact");
        session.lab_options.take_if(|_| !*IN_LAB);
        session
    }

    /// Always in the lab, for steps that change the host or need one of the lab's options.
    pub fn in_lab(name: &str, options: &str) -> Self {
        let (mut suffix, mut options) = (String::new(), options.to_owned());
        let kernel = uses_latest().then(|| "latest".into());
        for (option, value) in [("kernel", kernel), ("cpu", std::env::var(USE_CPU).ok())] {
            if let Some(value) = value {
                suffix += &format!("-{value}");
                options = format!("--{option} {value} {options}");
            }
        }
        let folder = root().join(format!("target/system-tests{suffix}/{name}"));
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(folder.join("in")).unwrap();
        fs::create_dir_all(folder.join("out")).unwrap();
        let cpu = (options.rsplit_once("--cpu ")).and_then(|(_, rest)| rest.split(' ').next());
        Self {
            folder,
            cpu: Cpu::named(cpu.unwrap_or("zen")),
            lab_options: Some(options.split_whitespace().map(String::from).collect()),
            script: String::new(),
            time_limit: LAB_TIME_LIMIT,
        }
    }

    /// Gives the lab this many more seconds.
    pub fn allow(&mut self, seconds: u64) -> &mut Self {
        self.time_limit += seconds;
        self
    }

    /// Where to put a file that steps then find as `$IN/NAME`.
    pub fn input(&self, name: &str) -> PathBuf {
        self.folder.join("in").join(name)
    }

    pub fn file(&mut self, name: &str, contents: impl AsRef<[u8]>) -> &mut Self {
        fs::write(self.input(name), contents).unwrap();
        self
    }

    /// Builds `$IN/NAME` with the C compiler. `arguments` are its sources in the checkout, and flags.
    pub fn compile(&self, name: &str, arguments: &str) -> PathBuf {
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Wextra", "-Werror", "-o"]);
        run(cc.arg(self.input(name)).args(arguments.split(' ')));
        self.input(name)
    }

    /// Adds lines of bash whose output and status are kept under `name`.
    ///
    /// All steps share one shell and one scratch folder, which is the working directory. `pmcvm` is
    /// on the path. Files that are left in `$OUT` can be read from the [`Results`].
    pub fn step(&mut self, name: &str, commands: &str) -> &mut Self {
        // A write to `$OUT` is much work for the lab's host, which the meter would take in.
        writeln!(
            self.script,
            "{{\n{commands}\n}} >\"$scratch\"/.out 2>\"$scratch\"/.err </dev/null; echo $? >\"$OUT\"/{name}.status\n\
             cp \"$scratch\"/.out \"$OUT\"/{name}.out; cp \"$scratch\"/.err \"$OUT\"/{name}.err"
        )
        .unwrap();
        self
    }

    /// For guests with more vCPUs than the lab has CPUs. A vCPU that waits for another spins away
    /// its turn on the host, so long turns make such a guest very slow.
    pub fn take_short_turns(&mut self) -> &mut Self {
        if self.lab_options.is_some() {
            self.script += "mount -t debugfs debug /sys/kernel/debug\n\
                            echo 100000 >/sys/kernel/debug/sched/base_slice_ns\n\
                            echo HRTICK >/sys/kernel/debug/sched/features\n";
        }
        self
    }

    /// Adds a step that turns KVM's mediated PMU on. It needs the lab, and its latest kernel.
    pub fn mediate(&mut self) -> &mut Self {
        assert!(self.lab_options.is_some());
        self.step(
            "mediate",
            "module=$(cd /sys/module; echo kvm_*)
             /usr/sbin/rmmod $module; /usr/sbin/modprobe $module enable_mediated_pmu=1",
        )
    }

    /// Packs `guest`, and returns a command that boots it. Further flags may be added.
    pub fn boot_command(&self, name: &str, guest: &Guest) -> String {
        let files = self.pack(name, guest);
        format!("pmcvm run {files} --append '{KERNEL_ARGS}' --timeout 300")
    }

    /// Packs `guest`, and returns a command that boots it under `qemu`, with KVM's own PMU.
    pub fn qemu_command(&self, name: &str, guest: &Guest, qemu: &str) -> String {
        let files = self.pack(name, guest);
        format!(
            "{qemu} -accel kvm -cpu host -m 512 -nodefaults -display none -no-reboot -serial stdio \
             {files} -append 'console=ttyS0 panic=-1 {KERNEL_ARGS}'"
        )
    }

    fn pack(&self, name: &str, guest: &Guest) -> String {
        let [kernel, initrd] = self.kernel_and_initrd(name, guest);
        format!("--kernel {kernel:?} --initrd {initrd:?}")
    }

    /// Packs `guest`, for a VMM that takes other flags.
    pub fn kernel_and_initrd(&self, name: &str, guest: &Guest) -> [PathBuf; 2] {
        let initrd = self.input(&format!("{name}.img"));
        let kernel = guest.pack(&initrd, self.lab_options.is_some());
        [kernel.into(), initrd]
    }

    /// Packs a [`Guest::on_disk`] as the disk `$IN/NAME.iso`.
    pub fn job_disk(&mut self, name: &str, guest: &Guest) -> &mut Self {
        guest.pack(
            &self.input(&format!("{name}.iso")),
            self.lab_options.is_some(),
        );
        self
    }

    /// Adds a step that boots `guest`, with further `flags` for `pmcvm run`.
    pub fn guest(&mut self, name: &str, guest: &Guest, flags: &str) -> &mut Self {
        let command = self.boot_command(name, guest);
        self.step(name, &format!("{command} {flags}"))
    }

    /// The lab's processor in this session.
    pub fn cpu(&self) -> Cpu {
        self.cpu
    }

    /// Returns a command that runs `script` in the bare-metal guest. Further flags may be added.
    ///
    /// In the lab the script may name the host's registers and events, as [`Cpu::fill_in`] describes.
    pub fn bare_command(&mut self, name: &str, script: &str) -> String {
        self.file(&format!("{name}.script"), self.cpu.fill_in(script));
        format!("pmcvm run --kernel \"$bare\" --initrd \"$IN\"/{name}.script --memory 32")
    }

    /// Adds a step that runs `script` in the bare-metal guest, with further `flags` for `pmcvm run`.
    pub fn bare(&mut self, name: &str, script: &str, flags: &str) -> &mut Self {
        let command = self.bare_command(name, script);
        self.step(name, &format!("{command} --timeout 60 {flags}"))
    }

    pub fn run(&self) -> Results {
        // Sessions on a real host would compete for its counters and disturb each other's counts.
        static REAL_HOST: Mutex<()> = Mutex::new(());
        let (out, job) = (self.folder.join("out"), self.input("job.sh"));
        let prologue = format!(
            "OUT=$1 IN={:?}\nscratch=$(mktemp -d)\ntrap 'rm -rf \"$scratch\"' EXIT\ncd \"$scratch\"\n\
             mkdir bin; cp {:?} bin/pmcvm; chmod 755 . bin; PATH=$scratch/bin:$PATH\n\
             bare=$scratch/bare-metal; pmcvm selftest --save-guest \"$bare\"\n",
            self.folder.join("in"),
            *PMCVM,
        );
        fs::write(&job, prologue + &self.script).unwrap();

        let finished = if let Some(options) = &self.lab_options {
            let mut lab = Command::new(root().join("tests/lab/run"));
            lab.args(options)
                .args(["--timeout", &self.time_limit.to_string(), "--out"])
                .arg(&out);
            lab.arg("bash").arg(&job).arg("/mnt").output()
        } else {
            let _alone = REAL_HOST.lock().unwrap_or_else(PoisonError::into_inner);
            Command::new("bash").arg(&job).arg(&out).output()
        };
        let finished = finished.unwrap();
        for entry in fs::read_dir(self.folder.join("in")).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "img") {
                fs::remove_file(path).unwrap();
            }
        }
        Results {
            folder: out,
            host_log: String::from_utf8_lossy(&[finished.stdout, finished.stderr].concat()).into(),
        }
    }
}

pub struct Results {
    folder: PathBuf,
    host_log: String,
}

impl Results {
    pub fn step(&self, name: &str) -> Output {
        Output {
            name: name.into(),
            status: self.file(&format!("{name}.status")).trim().parse().unwrap(),
            stdout: self.file(&format!("{name}.out")),
            stderr: self.file(&format!("{name}.err")),
        }
    }

    /// Where a file that a step left in `$OUT` is now.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// A file that a step left in `$OUT`.
    pub fn file(&self, name: &str) -> String {
        let bytes = fs::read(self.path(name));
        let bytes = bytes.unwrap_or_else(|_| panic!("the host left no {name}:\n{}", self.host_log));
        String::from_utf8_lossy(&bytes).into()
    }
}
