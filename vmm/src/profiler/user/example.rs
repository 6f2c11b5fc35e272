//! A real program and a sample of it, for tests and for fuzzing. It needs the C compiler.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::contents::PageCache;
use super::sources::Sources;
use super::{Cut, Place, Programs};
use crate::profiler::sample::{Backing, GuestFile, Inode, Mapping, Program, SP, Stretch};

#[derive(Clone)]
pub struct Example {
    pub registers: [u64; 17],
    pub stack: Vec<u8>,
    /// The program comes first. Each has its mapping, its path and its bytes.
    pub files: Vec<(Mapping, PathBuf, Vec<u8>)>,
    /// Of the program, in the made-up page cache.
    pub absent_pages: Vec<u64>,
}

pub fn run(program: &str, arguments: &[&dyn AsRef<std::ffi::OsStr>]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

impl Example {
    /// Builds `app` with these flags, and runs it.
    pub fn new(app: &Path, flags: &str) -> Self {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/profiler/user/example.c");
        let build = format!("cc -O2 -fomit-frame-pointer {flags} -o \"$0\" \"$1\" && \"$0\"");
        let output = run("sh", &[&"-c", &build, &app, &source]);
        let (mut lines, number) = (output.lines(), |it| u64::from_str_radix(it, 16).unwrap());
        let registers = Vec::from_iter(lines.next().unwrap().split_whitespace().map(number));
        let stack = hex::decode(lines.next().unwrap()).unwrap();
        let code = lines.filter(|it| it.contains("r-xp") && it.contains('/'));
        let files = (0..).zip(code).map(|(file, line)| {
            let fields = Vec::from_iter(line.split_whitespace());
            let ((start, end), path) = (
                fields[0].split_once('-').unwrap(),
                &line[line.find('/').unwrap()..],
            );
            let mapping = Mapping {
                addresses: number(start)..number(end),
                backing: Backing::File {
                    number: file,
                    offset: number(fields[2]),
                },
            };
            (mapping, path.into(), fs::read(path).unwrap())
        });
        Self {
            registers: registers.try_into().unwrap(),
            stack,
            files: files.collect(),
            absent_pages: Vec::new(),
        }
    }

    /// Does all that `profile` does. Gives the program's own frames, outermost first.
    pub fn stack(&self, sources: &Sources) -> (Vec<String>, Result<(), Cut>) {
        let files = (0..).zip(&self.files).map(|(number, (_, path, bytes))| {
            let file = GuestFile {
                inode: Inode {
                    address: 0,
                    number: u64::from(number),
                    size: bytes.len() as u64,
                    modified: (0, 0),
                },
                path: path.as_os_str().as_encoded_bytes().into(),
                head: bytes[..bytes.len().min(4096)].into(),
            };
            (number, file)
        });
        let mut program = Program {
            registers: self.registers.map(Some),
            stack: vec![Stretch {
                address: self.registers[SP],
                bytes: self.stack.clone(),
            }],
            slot: 0,
            mappings: Some(self.files.iter().map(|it| it.0.clone()).collect()),
            files: files.collect(),
        };
        let (mut programs, mut places) = (Programs::new(sources, self), Vec::new());
        programs.note_changes(0, &mut program);
        let end = programs.unwind((0, 1), &program, &mut places);
        let frames = places.into_iter().rev().flat_map(|place| match place {
            Place::InFile { file: 0, offset } => programs.frames_at(0, offset),
            _ => Vec::new(),
        });
        (frames.map(|it| it.name).collect(), end)
    }
}

impl PageCache for Example {
    fn pages(&self, inode: Inode, first_page: u64, pages: u16) -> Vec<u8> {
        let (bytes, mut answer) = (
            &self.files[usize::try_from(inode.number).unwrap()].2,
            Vec::new(),
        );
        for (index, page) in (0..)
            .zip(bytes.chunks(4096))
            .skip(first_page.try_into().unwrap())
            .take(pages.into())
        {
            let is_present = inode.number > 0 || !self.absent_pages.contains(&index);
            answer.push(is_present.into());
            if is_present {
                answer.extend(page);
                answer.resize(answer.len() + 4096 - page.len(), 0);
            }
        }
        answer
    }
}
