//! Compiles the guest-side programs that pmcvm embeds.
//!
//! They are built with rustc alone, for the host's own target and with no C library, so that
//! `cargo install` needs neither another target nor a static libc.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const GUEST_SOURCES: &str = "../guest-images";

fn main() {
    let protocol = library("pmcvm_protocol", "protocol/src/lib.rs");
    program("init", "init/src/init.rs", &["--extern", &protocol]);
    program("bare-metal", "bare-metal/src/guest.rs", &[]);
    println!("cargo::rerun-if-changed={GUEST_SOURCES}/freestanding.rs");
}

/// Compiles a `no_std` library, and returns the value for `--extern`.
fn library(name: &str, root: &str) -> String {
    let output = format!("lib{name}.rlib");
    let path = compile(root, &output, &["--crate-type=rlib", "--crate-name", name]);
    format!("{name}={}", path.display())
}

/// Links a `no_std`, `no_main` program that starts at `_start` into `$OUT_DIR/NAME`.
fn program(name: &str, root: &str, more_flags: &[&str]) {
    let flags = [
        "--crate-type=bin",
        "-Clto=fat",
        "-Cstrip=symbols",
        "-Clink-arg=-nostartfiles",
        "-Clink-arg=-nostdlib",
        "-Clink-arg=-static",
    ];
    compile(root, name, &[&flags, more_flags].concat());
}

fn compile(root: &str, output: &str, flags: &[&str]) -> PathBuf {
    let root = Path::new(GUEST_SOURCES).join(root);
    let sources = root.parent().expect("a file in a directory");
    println!("cargo::rerun-if-changed={}", sources.display());

    let output = Path::new(&env::var_os("OUT_DIR").expect("set by Cargo")).join(output);
    let mut rustc = Command::new(env::var_os("RUSTC").expect("set by Cargo"));
    rustc
        .args(["--edition=2024", "--target=x86_64-unknown-linux-gnu"])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Ccodegen-units=1"])
        .arg("-Crelocation-model=static")
        .args(flags)
        .arg(&root)
        .arg("-o")
        .arg(&output);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc.status().expect("rustc starts");
    assert!(status.success(), "cannot compile {}", root.display());
    output
}
