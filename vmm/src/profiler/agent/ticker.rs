//! A clock for samples that needs no perf event.

use std::time::{Duration, Instant};

use anyhow::Result;
use vpmc_kvm::KickTimer;

/// Signals this thread at a steady rate, whether it runs or sleeps.
pub struct Ticker {
    _timer: KickTimer,
    period: Duration,
    next: Instant,
}

impl Ticker {
    pub fn new(hertz: u32) -> Result<Self> {
        let period = Duration::from_secs(1) / hertz;
        let next = Instant::now() + period;
        Ok(Self {
            _timer: KickTimer::every(period)?,
            period,
            next,
        })
    }

    pub fn due(&mut self) -> u32 {
        let Some(late) = Instant::now().checked_duration_since(self.next) else {
            return 0;
        };
        let ticks = (1 + late.as_nanos() / self.period.as_nanos())
            .try_into()
            .unwrap_or(u32::MAX);
        self.next += self.period * ticks;
        ticks
    }
}
