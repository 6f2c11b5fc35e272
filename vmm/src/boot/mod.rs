//! How a guest starts. [`firmware`] boots a disk. The rest boots a kernel directly, by doing what
//! firmware and a boot loader would.

pub mod acpi;
mod entry;
pub mod firmware;
pub mod kernel;
mod linux;
mod multiboot;

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use vm_memory::{Bytes, GuestAddress};

pub use entry::Entry;

use crate::base::input;
use crate::hv::memory::{self, GuestRam, MIB, PAGE_SIZE, layout};

/// Every header that identifies a kernel lies within this many bytes of its start.
const HEADER_SPAN: u64 = 8192;

/// An open kernel or initramfs.
pub struct Image {
    file: File,
    size: u64,
    /// What it is and where it came from, for messages.
    label: String,
}

impl Image {
    /// `role` is `kernel` or `initrd`.
    pub fn open(role: &str, path: &Path) -> Result<Self> {
        let label = format!("the {role} {}", path.display());
        let file = input::open_without_waiting(path).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::PermissionDenied => "make it readable, or use a copy".into(),
                _ => format!("check --{role} or boot.{role}"),
            };
            anyhow::anyhow!("cannot open {label}: {error}; {remedy}")
        })?;
        Self::new(file, label)
    }

    pub fn new(file: File, label: String) -> Result<Self> {
        let metadata = file
            .metadata()
            .with_context(|| format!("cannot read {label}"))?;
        ensure!(
            metadata.is_file(),
            "{label} is not a file; name the image itself"
        );
        let size = metadata.len();
        ensure!(size > 0, "{label} is empty; fetch or build it again");
        Ok(Self { file, size, label })
    }

    /// Copies `length` bytes from `offset` in the file to `address`.
    fn copy(&mut self, offset: u64, length: u64, ram: &GuestRam, address: u64) -> Result<()> {
        ensure!(
            offset
                .checked_add(length)
                .is_some_and(|end| end <= self.size),
            "{} is cut short at {} bytes; fetch or build it again",
            self.label,
            self.size
        );
        if length > 0 {
            self.file.seek(SeekFrom::Start(offset))?;
            ram.read_exact_volatile_from(GuestAddress(address), &mut self.file, length.try_into()?)
                .with_context(|| format!("cannot load {}", self.label))?;
        }
        Ok(())
    }

    /// Loads the whole file as high as it goes between `floor` and `ceiling`. Returns the address.
    fn copy_to_top(&mut self, ram: &GuestRam, floor: u64, ceiling: u64) -> Result<u32> {
        let needed = floor + self.size + PAGE_SIZE;
        ensure!(
            needed <= ceiling.min(layout::DEVICE_GAP),
            "{} is {} MiB, more than this kernel can reach; use a disk for large files",
            self.label,
            self.size / MIB
        );
        require_memory(ram, needed, &format!("the kernel and {}", self.label))?;
        let address = (memory::low_end(ram).min(ceiling) - self.size) & !(PAGE_SIZE - 1);
        self.copy(0, self.size, ram, address)?;
        Ok(address.try_into()?)
    }

    /// Loads an ELF file's segments at their physical addresses. Returns its entry and its end.
    fn load_elf(&mut self, ram: &GuestRam) -> Result<(u64, u64)> {
        use elf::abi::{EM_386, EM_X86_64, ET_EXEC, PT_INTERP, PT_LOAD};
        let label = self.label.clone();
        let parsed = elf::ElfStream::<elf::endian::LittleEndian, _>::open_stream(&self.file)
            .with_context(|| format!("{label} is a damaged ELF file"))?;
        let (header, mut segments) = (parsed.ehdr, parsed.segments().clone());
        ensure!(
            matches!(header.e_machine, EM_386 | EM_X86_64)
                && header.e_type == ET_EXEC
                && segments.iter().all(|segment| segment.p_type != PT_INTERP),
            "{label} is an ELF file but not an x86 kernel; give a bzImage or a vmlinux"
        );
        segments.retain(|segment| segment.p_type == PT_LOAD && segment.p_memsz > 0);
        let mut end = 0;
        for segment in &segments {
            let size = segment.p_memsz.max(segment.p_filesz);
            end = end.max(segment.p_paddr.saturating_add(size));
            ensure!(
                segment.p_paddr >= layout::EXTENDED_START && end <= layout::DEVICE_GAP,
                "{label} asks to be loaded at {:#x}, outside 1 MiB to 3 GiB; is it a kernel?",
                segment.p_paddr
            );
        }
        require_memory(ram, end, &label)?;
        for segment in &segments {
            self.copy(segment.p_offset, segment.p_filesz, ram, segment.p_paddr)?;
        }
        Ok((header.e_entry, end))
    }
}

fn require_memory(ram: &GuestRam, end: u64, for_what: &str) -> Result<()> {
    let have = memory::low_end(ram);
    ensure!(
        end <= have,
        "the guest has {} MiB, and it takes {} MiB to load {for_what}; raise --memory or memsize",
        have / MIB,
        end.div_ceil(MIB)
    );
    Ok(())
}

enum Format {
    BzImage(Box<linux_loader::bootparam::setup_header>),
    Vmlinux,
    Multiboot(multiboot::Header),
}

/// A kernel whose format is known.
pub struct Kernel {
    image: Image,
    format: Format,
}

impl Kernel {
    pub fn new(mut image: Image) -> Result<Self> {
        let mut start = Vec::new();
        image.file.rewind()?;
        (&image.file).take(HEADER_SPAN).read_to_end(&mut start)?;
        let format = if let Some(header) = linux::bzimage_header(&start, &image)? {
            Format::BzImage(Box::new(header))
        } else if let Some(header) = multiboot::Header::find(&start) {
            Format::Multiboot(header)
        } else if start.starts_with(b"\x7fELF\x02") {
            Format::Vmlinux
        } else {
            bail!(
                "{} is not a bzImage, a 64-bit ELF vmlinux or a Multiboot kernel; \
                 give a file such as /boot/vmlinuz-*",
                image.label
            );
        };
        Ok(Self { image, format })
    }

    pub fn is_multiboot(&self) -> bool {
        matches!(self.format, Format::Multiboot(_))
    }

    /// Puts the kernel in memory. Linux gets working defaults before `args`.
    pub fn load(mut self, ram: &GuestRam, initrd: Option<Image>, args: &str) -> Result<Entry> {
        let image = &mut self.image;
        match self.format {
            Format::BzImage(header) => linux::load_bzimage(image, *header, ram, initrd, args),
            Format::Vmlinux => linux::load_vmlinux(image, ram, initrd, args),
            Format::Multiboot(header) => multiboot::load(image, &header, ram, initrd, args),
        }
    }
}

fn write_command_line(ram: &GuestRam, text: &str, limit: u32) -> Result<u32> {
    ensure!(
        text.len() <= limit.min(u16::MAX.into()) as usize,
        "the kernel's command line is {} bytes, and it takes {limit}; shorten --append or boot.args",
        text.len()
    );
    ensure!(
        !text.contains('\0'),
        "boot.args holds a NUL character; remove it"
    );
    // Fresh memory supplies the terminator.
    ram.write_slice(text.as_bytes(), GuestAddress(layout::COMMAND_LINE))?;
    Ok(layout::COMMAND_LINE.try_into()?)
}
