//! Shell checks for one boot of a Linux guest.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{debian_kernel, kernel_for, root, run, uses_latest};

/// The guest has busybox, `perf`, `work`, `known-loop` and `probe` (`tests/guest/probe.c`).
#[derive(Clone)]
pub struct Guest {
    kernel: PathBuf,
    script: String,
    extras: Vec<String>,
    has_latest_perf: bool,
}

impl Guest {
    /// With one of [`debian_kernel`]'s versions.
    pub fn new(version: &str) -> Self {
        Self::with_kernel(debian_kernel(version).join("vmlinuz"))
    }

    /// The same kernel as an ELF file, which boots much sooner and has no KASLR.
    pub fn unpacked(version: &str) -> Self {
        Self::with_kernel(
            run(Command::new(root().join("tests/guest/vmlinux")).arg(kernel_for(version))).into(),
        )
    }

    /// For the system of `tests/guest/debian-disk`, which has its own kernel and perf, and no `work`.
    pub fn on_disk() -> Self {
        Self {
            has_latest_perf: false,
            ..Self::with_kernel(PathBuf::new())
        }
    }

    pub fn with_kernel(kernel: PathBuf) -> Self {
        Self {
            kernel,
            script: String::new(),
            extras: Vec::new(),
            has_latest_perf: uses_latest(),
        }
    }

    /// With the perf of `latest`, whatever the kernel.
    pub fn with_latest_perf(mut self) -> Self {
        self.has_latest_perf = true;
        self
    }

    /// Adds a program by name, or any file as `HOST_PATH=GUEST_PATH`.
    pub fn with(mut self, extra: &str) -> Self {
        self.extras.push(extra.into());
        self
    }

    /// Loads these modules of one of [`debian_kernel`]'s versions, in this order, unless they are
    /// built in.
    pub fn loading(mut self, version: &str, modules: &str) -> Self {
        for module in modules.split(' ') {
            let mut find = Command::new("find");
            find.arg(debian_kernel(version));
            let path = run(find.args(["-name", &format!("{module}.ko*")]));
            if let Some((_, name)) = path.rsplit_once('/') {
                self = (self.with(&format!("{path}=/{name}"))).then(&format!("insmod /{name}"));
            }
        }
        self
    }

    /// Adds lines whose output and status [`Output::check`](crate::Output::check) finds again.
    pub fn check(mut self, name: &str, commands: &str) -> Self {
        // Writing to the console while measuring would add to the counts.
        write!(
            self.script,
            "{{\n{commands}\n}} >/.out 2>&1\nstatus=$?\necho '<<< {name}'; cat /.out; echo \">>> $status\"\nstty echo\n"
        )
        .unwrap();
        self
    }

    /// Hides the kernel's symbols from here on. perf reads them several times for each profile,
    /// which takes the lab a minute.
    pub fn without_kernel_symbols(self) -> Self {
        self.then(
            "grep -m1 ' _text$' /proc/kallsyms >/.symbols; mount --bind /.symbols /proc/kallsyms",
        )
    }

    /// Adds lines that write straight to the console.
    pub fn then(mut self, commands: &str) -> Self {
        self.script += &format!("{commands}\n");
        self
    }

    /// Returns the kernel for that image.
    pub(crate) fn pack(&self, image: &Path, metered: bool) -> &Path {
        let job = image.with_extension("job");
        let meter = if metered { "export METER=1\n" } else { "" };
        fs::write(&job, format!("{meter}{}", self.script)).unwrap();
        let mut pack = Command::new(root().join("tests/guest/pack"));
        if self.has_latest_perf {
            pack.env(
                "PERF",
                run(&mut Command::new(root().join("guest-images/latest-perf"))),
            );
        }
        run(pack.arg(image).arg(job).args(&self.extras));
        &self.kernel
    }
}
