//! Puts a running VM's serial console on our standard streams.

use std::io::{self, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::thread;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::{Client, Request};
use crate::base::signals;
use crate::devices::console::{Escapes, Output, RawTerminal, WRAP_LINES};

/// Returns at Ctrl-A d, when the VM ends, or with a signal that ends it.
pub fn attach_console(name: &str) -> Result<Option<Signal>> {
    let (mut vm, is_typed) = (Client::connect(name)?, io::stdin().is_terminal());
    vm.ask(&Request::Console { is_typed }, &[])?;
    signals::pipe()?;
    let (mut input, mut from_guest) = (vm.stream().try_clone()?, vm.into_reader());
    let terminal = RawTerminal::enter()?;
    if terminal.is_some() {
        log::info!("the console of {name} follows; Ctrl-A d detaches");
    }
    // A background job that read its terminal would be stopped.
    if terminal.is_some() || !is_typed {
        thread::Builder::new().spawn(move || {
            let (mut escapes, mut buffer) = (Escapes::default(), [0; 4096]);
            while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
                let (bytes, detaches) = escapes.strip(&buffer[..count], b'd');
                if input.write_all(&bytes).is_err() || detaches {
                    _ = input.shutdown(Shutdown::Both);
                    break;
                }
            }
        })?;
    }
    let ((ended, running), mut output) = (io::pipe()?, Output::new()?);
    thread::Builder::new().spawn(move || {
        _ = io::copy(&mut from_guest, &mut output);
        drop(running);
    })?;
    let signal = signals::wait_for(&ended, |_| false)?;
    if io::stdout().is_terminal() {
        _ = Output::new()?.write_all(&[WRAP_LINES, b"\n"].concat());
    }
    Ok(signal)
}
