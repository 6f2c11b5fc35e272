use std::io::Write;

use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::modules::{Need, Tree};
use super::*;

const RELEASE: &str = "6.1.0-test";

struct Root(TempDir);

impl Root {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn add(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn add_bzimage(&self, name: &str, release: &str) -> PathBuf {
        let mut image = vec![0; 0x1000];
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x20e..0x210].copy_from_slice(&0x400u16.to_le_bytes());
        write!(&mut image[0x600..], "{release} (someone@somewhere) #1").unwrap();
        self.add(name, image)
    }

    fn release_found(&self, running: &str, wanted: Option<&str>) -> Result<String> {
        KernelFile::find_under(self.0.path(), running, wanted.map(Path::new))?.release()
    }

    /// A kernel whose modules are in `directory`: c needs b-b and a, which is built in.
    fn add_modules(&self, directory: &str, extension: &str) {
        let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packed.write_all(&module("")).unwrap();
        let order = format!("x/c.{extension}\nx/b-b.{extension}\nx/gone.{extension}\n");
        self.add(&format!("{directory}/modules.order"), order);
        self.add(&format!("{directory}/modules.builtin"), "kernel/a.ko\n");
        self.add(&format!("{directory}/x/c.ko"), module("b_b,a"));
        self.add(
            &format!("{directory}/x/b-b.ko.gz"),
            packed.finish().unwrap(),
        );
    }
}

/// An ELF file whose one section, `.modinfo`, is also its table of section names.
fn module(depends: &str) -> Vec<u8> {
    let facts = format!("\0.modinfo\0license=GPL\0depends={depends}\0");
    let mut image = vec![0; 192];
    image[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    let (table, entry_size, count, names) = ((40, 64), (58, 64), (60, 2), (62, 1));
    let (name, kind, offset) = ((128, 1), (132, 3), (152, 192));
    let size = (160, facts.len().try_into().unwrap());
    for (at, value) in [table, entry_size, count, names, name, kind, offset, size] {
        image[at] = value;
    }
    [image, facts.into_bytes()].concat()
}

fn load_order(kernel: &Path, names: &[&str]) -> Result<Vec<String>> {
    let option = Some("CONFIG_IT");
    let needs: Vec<_> = names
        .iter()
        .map(|&module| Need { module, option })
        .collect();
    let modules = Tree::find(kernel, RELEASE)?.unwrap().resolve(&needs)?;
    assert!(modules.iter().all(|it| it.image.starts_with(b"\x7fELF")));
    Ok(modules.into_iter().map(|module| module.name).collect())
}

fn message<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("an error"))
}

#[test]
fn takes_the_running_kernel_or_else_the_newest() {
    let root = Root::new();
    assert!(message(root.release_found("6.9.0", None)).contains("apt install"));
    root.add_bzimage("boot/vmlinuz-6.9.0", "6.9.0");
    root.add_bzimage("lib/modules/6.12.1/vmlinuz", "6.12.1");
    root.add("lib/modules/7.0.0/modules.builtin", "");
    assert_eq!(root.release_found("6.9.0", None).unwrap(), "6.9.0");
    assert_eq!(root.release_found("5.0.0", None).unwrap(), "6.12.1");
    assert_eq!(
        root.release_found("6.9.0", Some("6.12.1")).unwrap(),
        "6.12.1"
    );
    let unknown = message(root.release_found("6.9.0", Some("6.1")));
    assert!(
        unknown.ends_with("Installed are: 6.9.0, 6.12.1."),
        "{unknown}"
    );
}

#[test]
fn the_release_comes_from_the_image() {
    let root = Root::new();
    let banners = format!(
        "\x7fELF Linux version %s\0Linux version {RELEASE} {:99}",
        ""
    );
    for path in [
        root.add_bzimage("vmlinuz-5", RELEASE),
        root.add("vmlinux", banners),
    ] {
        assert_eq!(root.release_found("", path.to_str()).unwrap(), RELEASE);
    }
    let text = root.add("notes", "hello");
    assert!(message(root.release_found("", text.to_str())).contains("not a Linux kernel"));
}

#[test]
fn modules_are_found_in_each_layout_and_follow_their_dependencies() {
    for (kernel, modules, extension) in [
        ("boot/vmlinuz", "lib/modules/6.1.0-test", "ko"),
        ("vmlinuz", "usr/lib/modules/6.1.0-test", "ko"),
        ("6.1.0-test/vmlinuz", "6.1.0-test", "ko"),
        ("arch/x86/boot/bzImage", ".", "o"),
    ] {
        let root = Root::new();
        root.add_modules(modules, extension);
        root.add("include/config/kernel.release", format!("{RELEASE}\n"));
        let kernel = root.add_bzimage(kernel, RELEASE);
        assert_eq!(
            load_order(&kernel, &["a", "c", "b-b"]).unwrap(),
            ["b_b", "c"]
        );
        assert!(Tree::find(&kernel, "6.1.0-other").unwrap().is_none());
    }
}

#[test]
fn a_missing_or_damaged_module_is_named() {
    let root = Root::new();
    root.add_modules(RELEASE, "ko");
    let path = root.add_bzimage("6.1.0-test/vmlinuz", RELEASE);
    assert!(message(load_order(&path, &["gone"])).contains("CONFIG_IT"));
    let kernel = KernelFile::find(Some(&path)).unwrap();
    let refusal = message(
        initramfs::Drivers::find(&kernel, None)
            .unwrap()
            .for_command(false),
    );
    assert!(refusal.contains("CONFIG_VIRTIO_MMIO"), "{refusal}");

    root.add("6.1.0-test/x/c.ko", module("gone"));
    assert!(message(load_order(&path, &["c"])).contains("c needs gone"));
    root.add("6.1.0-test/x/c.ko", "junk");
    assert!(message(load_order(&path, &["c"])).contains("cannot read the module"));
}

#[test]
fn the_root_disk_follows_the_command_line() {
    let default = initramfs::root_disk("quiet -- ro").unwrap();
    assert_eq!((default.device, default.read_only), (None, false));
    let named = initramfs::root_disk("rw root=/dev/vda root=/dev/vdb2 ro init=/x").unwrap();
    assert_eq!(named.device.as_deref(), Some(c"/dev/vdb2"));
    assert_eq!((named.read_only, &*named.init), (true, c"/x"));
    assert!(message(initramfs::root_disk("root=UUID=1")).contains("--initrd"));
}

#[test]
fn unpacked_copies_follow_the_content_and_are_few() {
    let root = Root::new();
    let cache = root.0.path().join("cache");
    let unpack = |content: &str, damage: u8| {
        let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::none());
        packed.write_all(content.as_bytes()).unwrap();
        let mut payload = packed.finish().unwrap();
        payload[15] ^= damage;
        let mut image = fs::read(root.add_bzimage("bzImage", RELEASE)).unwrap();
        (image[0x1f1], image[0x24c]) = (7, payload.len().try_into().unwrap());
        let kernel = KernelFile::find(Some(&root.add("bzImage", [image, payload].concat())))?;
        Ok::<_, anyhow::Error>(std::io::read_to_string(unpacked::cached_in(
            &cache, &kernel,
        )?)?)
    };
    let copies = || {
        fs::read_dir(&cache)
            .unwrap()
            .map(|copy| copy.unwrap().path())
    };

    assert!(unpack("damaged", 1).is_err());
    assert_eq!(unpack("build 0", 0).unwrap(), "build 0");
    assert_eq!(copies().count(), 1);
    fs::write(copies().next().unwrap(), "cut").unwrap();
    for build in (0..10).map(|number| format!("build {number}")) {
        assert_eq!(unpack(&build, 0).unwrap(), build);
    }
    assert_eq!(copies().count(), 6);
}
