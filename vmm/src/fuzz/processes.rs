//! A guest's BTF, the structures of its processes, and their programs and stacks.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use arbitrary::Unstructured;

use super::edits;
use crate::profiler::linux::btf::Btf;
use crate::profiler::linux::capture::Capturer;
use crate::profiler::linux::example_process::{
    self as example, KERNEL_STACK_TOP, STACK, SYSTEM_CALL,
};
use crate::profiler::linux::files::Files;
use crate::profiler::linux::vmstat::VmStat;
use crate::profiler::sample::{self, CpuMode, Sample};
use crate::profiler::user::example::Example;
use crate::profiler::user::sources::Sources;

const STACK_BYTES: usize = 6000;

pub fn kernel_structures(input: &mut Unstructured) -> Result<()> {
    let (mut btf, mut memory) = (example::btf(), example::memory());
    if input.ratio(1, 3)? {
        btf = edits::binary(&btf, input)?;
    }
    // Most of the memory is zeros, so changes go to the words that are not, and may make circles.
    let places = memory.0[..3].iter().flat_map(|(start, piece)| {
        let words = piece.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it));
        (*start..).step_by(8).zip(words).filter(|it| it.1 != 0)
    });
    let places = Vec::from_iter(places);
    for _ in 0..input.int_in_range(0..=4)? {
        let values = [
            edits::number(input)?,
            !edits::number(input)?,
            input.choose(&places)?.1,
        ];
        memory.set(input.choose(&places)?.0, &[*input.choose(&values)?]);
    }

    let counters = Btf::parse(&btf).and_then(|btf| VmStat::of(&example::kernel(), &btf));
    _ = (counters.and_then(|it| it.read(&memory))).map(|it| it.since(it));
    let layout = example::layout(&btf)?;
    let pointers = [
        STACK + 0x100,
        KERNEL_STACK_TOP - 200,
        !edits::number(input)?,
    ];
    let state = (
        *input.choose(&[0, 3])?,
        SYSTEM_CALL,
        *input.choose(&pointers)?,
    );
    let mut capturer = Capturer::new(layout.clone(), 0, STACK_BYTES);
    let (task, program) = example::capture(&mut capturer, &memory, state).context("no task")?;
    if let Some(program) = &program {
        assert!(program.stack.iter().map(|it| it.bytes.len()).sum::<usize>() <= STACK_BYTES);
        for (_, file) in &program.files {
            assert!(file.path.len() <= 4096);
            Files {
                memory: &memory,
                layout: &layout,
            }
            .page(&file.inode, edits::number(input)?);
        }
    }
    let (mut bytes, task) = (Vec::new(), Some(task));
    let sample = Sample {
        vcpu: 0,
        mode: CpuMode::GuestUser,
        count: 1,
        nanoseconds: 0,
        weight: 1,
    };
    sample.encode(
        &[],
        Some(&sample::Context {
            task,
            program,
            host: None,
        }),
        &mut bytes,
    );
    let mut rest = &bytes[..];
    assert!(Sample::decode(&mut rest).is_some_and(|it| it.2.task == task) && rest.is_empty());
    Ok(())
}

pub fn program_and_stack(input: &mut Unstructured) -> Result<()> {
    // Without separate pages for code, the file is nearly all tables.
    static EXAMPLES: LazyLock<[Example; 2]> = LazyLock::new(|| {
        let folder = tempfile::tempdir().unwrap();
        let flags =
            ["-g", "-g -gz -rdynamic"].map(|it| format!("{it} -Wl,-z,noseparate-code,-z,norelro"));
        flags.map(|it| Example::new(&folder.path().join("app"), &it))
    });
    let mut example = input.choose(&*EXAMPLES)?.clone();
    for _ in 0..input.int_in_range(1..=4)? {
        match input.int_in_range(0..=7)? {
            0 => example.registers[input.choose_index(17)?] = edits::number(input)?,
            1 => example.absent_pages.push(input.int_in_range(0..=3)?),
            2 => example.stack = edits::binary(&example.stack, input)?,
            _ => example.files[0].2 = edits::binary(&example.files[0].2, input)?,
        }
    }
    let (names, _) = example.stack(&Sources::default());
    for name in &names {
        let is_plain = |byte| matches!(byte, b' '..=b'~') && byte != b';';
        assert!(
            name.bytes().all(is_plain) && !name.is_empty() && !name.starts_with('['),
            "{name:?}"
        );
    }
    names.first().map(drop).context("it is no ELF file")
}
