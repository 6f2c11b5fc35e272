//! Why the init gave up.

use alloc::format;
use alloc::string::String;
use core::ffi::CStr;

use pmcvm_protocol::FAILURE_PREFIX;

use crate::sys::{self, Errno};

pub type Result<T = ()> = core::result::Result<T, Failure>;

pub struct Failure(pub String);

impl Failure {
    /// Prints it on the console.
    pub fn print(&self) {
        sys::print_error(&format!("{FAILURE_PREFIX}{}\n", self.0));
    }
}

pub trait Context<T> {
    /// Words an error as "cannot ACTION OBJECT: CAUSE".
    fn context(self, action: &str, object: &CStr) -> Result<T>;
}

impl<T> Context<T> for core::result::Result<T, Errno> {
    fn context(self, action: &str, object: &CStr) -> Result<T> {
        self.map_err(|cause| {
            let object = object.to_string_lossy();
            Failure(format!("cannot {action} {object}: {cause}"))
        })
    }
}
