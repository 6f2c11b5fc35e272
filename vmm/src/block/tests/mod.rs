//! Tests of whole disks. qemu-img makes the sparse images, and judges what we have written.

mod confinement;
mod flat;
mod refusals;
mod sharing;
mod vmdk;
mod writes;

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::{Command, Output};
use std::sync::Once;

use fastrand::Rng;
use tempfile::TempDir;

use super::*;

/// Not a whole number of clusters or grains.
const SIZE: usize = (3 << 20) + 1536;

/// Each image that can be written, with the commands that make it from `data.raw`.
const WRITABLE: [(&str, &str); 12] = [
    (
        "plain.qcow2",
        "qemu-img convert -O qcow2 data.raw plain.qcow2",
    ),
    (
        "packed.qcow2",
        "qemu-img convert -c -O qcow2 data.raw packed.qcow2",
    ),
    (
        "old.qcow2",
        "qemu-img convert -O qcow2 -o compat=0.10,cluster_size=4k data.raw old.qcow2",
    ),
    // Its refcount table has to grow.
    (
        "tiny.qcow2",
        "qemu-img convert -O qcow2 -o cluster_size=512,refcount_bits=64 data.raw tiny.qcow2",
    ),
    (
        "chain.qcow2",
        "qemu-img convert -c -O qcow2 data.raw base.img
         qemu-img create -f qcow2 -b base.img -F qcow2 -o refcount_bits=1 middle.qcow2
         qemu-io -c 'write -z 0 256k' -c 'write -P 7 1m 5k' middle.qcow2
         qemu-img create -f qcow2 -b middle.qcow2 -F qcow2 -o cluster_size=16k chain.qcow2
         qemu-io -c 'write -z 1m 32k' chain.qcow2",
    ),
    (
        "short-base.qcow2",
        "head -c 1000000 data.raw > base.raw
         qemu-img create -f qcow2 -b base.raw -F raw short-base.qcow2 $(stat -c %s data.raw)",
    ),
    (
        "on-vmdk.qcow2",
        "qemu-img convert -O vmdk -o subformat=streamOptimized data.raw base.vmdk
         qemu-img create -f qcow2 -b base.vmdk -F vmdk on-vmdk.qcow2",
    ),
    (
        "sparse.vmdk",
        "qemu-img convert -O vmdk data.raw sparse.vmdk",
    ),
    (
        "split.vmdk",
        "split -n 2 --filter 'head -c 1536k > $FILE' data.raw
         for x in xaa xab; do
           qemu-img convert -O vmdk -o subformat=twoGbMaxExtentSparse $x $x.vmdk
         done
         sed '/^RW/{p;s/xaa/xab/}' xaa.vmdk > split.vmdk",
    ),
    (
        "chain.vmdk",
        "qemu-img convert -O vmdk -o subformat=monolithicFlat data.raw base.vmdk
         qemu-img create -f vmdk -b base.vmdk -F vmdk -o subformat=twoGbMaxExtentSparse middle.vmdk
         qemu-io -c 'write -P 7 1m 5k' middle.vmdk
         qemu-img create -f vmdk -b middle.vmdk -F vmdk -o zeroed_grain=on chain.vmdk
         qemu-io -c 'write -z 0 512k' chain.vmdk",
    ),
    (
        "flat.vmdk",
        "qemu-img convert -O vmdk -o subformat=twoGbMaxExtentFlat data.raw flat.vmdk",
    ),
    ("copy.raw", "cp data.raw copy.raw"),
];

/// Holds `data.raw`, which is partly data and partly zeros.
struct Folder(TempDir);

impl Folder {
    fn with(script: &str) -> Self {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(|| system_tests::install_packages(&["qemu-utils"]));
        let (folder, mut random) = (Self(tempfile::tempdir().unwrap()), Rng::with_seed(1));
        let mut data = vec![0; SIZE];
        for start in [0, 900 << 10, SIZE - (200 << 10)] {
            // It must be worth compressing.
            data[start..][..200 << 10].fill_with(|| random.u8(b'a'..b'e'));
        }
        fs::write(folder.path("data.raw"), data).unwrap();
        folder.run(script);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn attempt(&self, script: &str) -> Output {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    #[track_caller]
    fn run(&self, script: &str) {
        let output = self.attempt(script);
        assert!(output.status.success(), "{script}: {output:?}");
    }

    #[track_caller]
    fn open(&self, name: &str) -> Disk {
        open(&self.path(name)).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, name: &str, cause: &str) {
        let message = refusal(&self.path(name));
        assert!(message.contains(cause), "expected {cause:?}: {message}");
    }

    /// It may have leaked clusters, which only take room.
    #[track_caller]
    fn assert_sound(&self, name: &str) {
        let check = self.attempt(&format!("qemu-img check {name}"));
        assert!(
            matches!(check.status.code(), Some(0 | 3)),
            "{name}: {check:?}"
        );
    }

    /// The disk's contents, as QEMU reads them.
    fn as_qemu_reads(&self, name: &str) -> Vec<u8> {
        self.run(&format!("qemu-img convert -O raw {name} qemu.raw"));
        fs::read(self.path("qemu.raw")).unwrap()
    }

    fn patch(&self, name: &str, offset: u64, bytes: &[u8]) {
        let file = File::options().write(true).open(self.path(name)).unwrap();
        file.write_all_at(bytes, offset).unwrap();
    }

    fn peek<const N: usize>(&self, name: &str, offset: u64) -> [u8; N] {
        let (file, mut bytes) = (File::open(self.path(name)).unwrap(), [0; N]);
        file.read_exact_at(&mut bytes, offset).unwrap();
        bytes
    }

    fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let paths = fs::read_dir(&self.0).unwrap().map(|it| it.unwrap().path());
        let mut files = Vec::from_iter(paths.map(|it| (it.clone(), fs::read(it).unwrap())));
        files.sort();
        files
    }
}

fn open(path: &Path) -> Result<Disk> {
    Disk::open(path, Access::Write, &Allowed::default())
}

fn ephemeral(path: &Path) -> Disk {
    Disk::open(path, Access::Ephemeral, &Allowed::default()).unwrap()
}

#[track_caller]
fn refusal(path: &Path) -> String {
    format!("{:#}", open(path).err().expect("a refusal"))
}

fn contents(disk: &Disk) -> Vec<u8> {
    let mut content = vec![0xee; disk.size().try_into().unwrap()];
    disk.read_at(&mut content, 0).unwrap();
    content
}

/// Whole sectors: mostly a few, sometimes several clusters, and sometimes the disk's last.
fn random_range(random: &mut Rng, size: usize) -> Range<usize> {
    let most = random.choice([8, 8, 8, 512]).unwrap();
    let (count, sectors) = (random.usize(1..=most), size / 512);
    let start = random.usize(..sectors).min(sectors - count);
    start * 512..(start + count) * 512
}

/// Makes the same writes to `disk` and `twin`, and compares a read after each.
fn scribble(disk: &Disk, twin: &mut [u8], seed: u64, writes: usize) {
    let mut random = Rng::with_seed(seed);
    for _ in 0..writes {
        let range = random_range(&mut random, twin.len());
        random.fill(&mut twin[range.clone()]);
        disk.write_at(&twin[range.clone()], range.start as u64)
            .unwrap();
        if random.u8(..40) == 0 {
            disk.flush().unwrap();
        }
        let range = random_range(&mut random, twin.len());
        let mut found = vec![0xee; range.len()];
        disk.read_at(&mut found, range.start as u64).unwrap();
        assert!(found == twin[range.clone()], "{:?}: {range:?}", disk.path());
    }
}
