//! A small KVM monitor whose guests get CPU performance counters that tell the truth.

mod cli;
mod config;
mod host;
mod input;
mod logging;

fn main() -> std::process::ExitCode {
    logging::init();
    cli::main()
}
