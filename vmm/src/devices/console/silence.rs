//! Tells the user, once, of a guest that has left its boot loader and does not use its serial port.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use event_manager::{EventOps, Events, MutEventSubscriber};
use vmm_sys_util::timerfd::TimerFd;

use crate::base::ExitHandle;
use crate::devices::serial::SerialPort;

const INTERVAL: Duration = Duration::from_secs(5);
const SILENT_INTERVALS: u32 = 4;

pub struct SilenceWatch {
    port: Arc<Mutex<SerialPort>>,
    timer: TimerFd,
    last_activity: Option<u64>,
    silent_intervals: u32,
    exit: ExitHandle,
}

impl SilenceWatch {
    pub fn new(port: Arc<Mutex<SerialPort>>, exit: ExitHandle) -> Result<Self> {
        let mut timer = TimerFd::new()?;
        timer.reset(INTERVAL, None)?;
        Ok(Self {
            port,
            timer,
            last_activity: Some(0),
            silent_intervals: 0,
            exit,
        })
    }

    /// Returns whether to look again.
    fn look(&mut self) -> bool {
        // A port that is busy is not silent, and this thread must not wait for it.
        let Ok(mut port) = self.port.try_lock() else {
            return true;
        };
        // Only an operating system asks for interrupts. Its prompt may then stand for ever.
        if port.guest_is_listening() {
            return false;
        }
        let before = std::mem::replace(&mut self.last_activity, port.activity());
        let is_silent = before.is_some() && before == self.last_activity;
        self.silent_intervals = if is_silent {
            self.silent_intervals + 1
        } else {
            0
        };
        if self.silent_intervals == SILENT_INTERVALS {
            log::warn!(
                "the guest's serial console has been silent for {:?}, and pmcvm has no screen. The \
                 guest needs console=ttyS0 on its kernel's command line, and virtio_pci and \
                 virtio_blk in its initramfs; docs/booting.md says how to add them",
                INTERVAL * SILENT_INTERVALS
            );
        }
        self.silent_intervals < SILENT_INTERVALS
    }
}

impl MutEventSubscriber for SilenceWatch {
    fn init(&mut self, ops: &mut EventOps) {
        self.exit.watch(ops, &self.timer);
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        _ = match self.look() {
            true => self.timer.reset(INTERVAL, None),
            false => self.timer.clear(),
        };
    }
}
