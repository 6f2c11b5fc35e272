//! What pmcvm and its guest init say to each other.
//!
//! A [`job::Job`] in the initramfs tells the init how to set the guest up. [`message`]s on a virtio
//! port then start each [`command::Command`] and carry its streams. Nothing here is a stored format.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

pub mod command;
pub mod frame;
pub mod job;
pub mod message;
mod wire;

/// Raise it with any change to commands or their messages: `pmcvm exec` may be of a later release
/// than its VM.
pub const VERSION: u32 = 1;

/// Starts each line that the init prints on the console when it gives up.
pub const FAILURE_PREFIX: &str = "pmcvm-init: ";
