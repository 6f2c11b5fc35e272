//! The end of the guest's console, kept for when the guest fails.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use pmcvm_protocol::FAILURE_PREFIX;

use crate::devices::lock;

const KEPT_BYTES: usize = 16 * 1024;

#[derive(Clone, Default)]
pub struct BootLog(Arc<Mutex<VecDeque<u8>>>);

impl BootLog {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(lock(&self.0).make_contiguous()).replace('\r', "")
    }

    /// Why the init gave up, if it did.
    pub fn init_failure(&self) -> Option<String> {
        let text = self.text();
        let (_, from_cause) = text.split_once(FAILURE_PREFIX)?;
        from_cause.lines().next().map(str::to_owned)
    }
}

impl Write for BootLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut kept = lock(&self.0);
        kept.extend(bytes);
        let excess = kept.len().saturating_sub(KEPT_BYTES);
        kept.drain(..excess);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
