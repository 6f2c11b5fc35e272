//! Starts VMs. Each way to start one ends in a [`VmSpec`](crate::machine::VmSpec):
//!
//! | Verb | Its spec comes from | In |
//! |---|---|---|
//! | `run` and `start`, and `stat`, `profile` and `tax` with a command | Flags and a `.vmx` file | [`boot`] |
//! | `restore`, `receive` | The manifest in a snapshot or a stream | [`incoming`] |

mod boot;
mod console;
mod disks;
mod firmware;
mod guest;
mod incoming;
mod logout;
mod network;
mod process;
mod profiled;
mod virtio;

pub use boot::run;
pub use incoming::{Admission, Source, receive, restore};
pub use network::Terms;
pub use process::{Launched, Options, status_of};
pub use profiled::{attach, run_profiled};
