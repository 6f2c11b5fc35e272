//! What pmcvm and its guest init say to each other.
//!
//! A [`job::Job`] in the initramfs tells the init what to do, and [`message`]s on a virtio port carry
//! a command's streams. Both ends come from one build, so nothing here is a stored format.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

pub mod job;
pub mod message;
mod wire;

/// Starts each line that the init prints on the console when it gives up.
pub const FAILURE_PREFIX: &str = "pmcvm-init: ";
