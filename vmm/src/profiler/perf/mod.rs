//! The perf events with which the host measures a VM. The guest's own are in `vpmc`.

mod exit_log;
mod pace;
mod sampling_event;

use std::io;

use vpmc::perf_event::{self, Event, Mapping, RESCHEDULING_NANOS, THIS_THREAD, sys};

use super::protocol::EventCode;
pub use exit_log::ExitLog;
pub use sampling_event::{Overflow, SamplingEvent};

pub const CLOCK: EventCode = EventCode {
    kind: sys::PERF_TYPE_SOFTWARE,
    config: sys::PERF_COUNT_SW_CPU_CLOCK as u64,
    selector: 0,
};

/// Where an event counts.
#[derive(Clone, Copy)]
pub struct Scope {
    pub guest: bool,
    pub host: bool,
    pub user: bool,
    pub kernel: bool,
}

impl Scope {
    pub const ALL: Self = Self {
        guest: true,
        host: true,
        user: true,
        kernel: true,
    };
    pub const GUEST: Self = Self {
        host: false,
        ..Self::ALL
    };
    pub const HOST: Self = Self {
        guest: false,
        ..Self::ALL
    };

    pub const fn user(self) -> Self {
        Self {
            kernel: false,
            ..self
        }
    }

    pub const fn kernel(self) -> Self {
        Self {
            user: false,
            ..self
        }
    }

    pub fn attributes(self, code: EventCode) -> sys::perf_event_attr {
        let mut attributes = perf_event::attributes();
        (attributes.type_, attributes.config) = (code.kind, code.config);
        attributes.config1 = code.selector;
        attributes.set_exclude_guest((!self.guest).into());
        attributes.set_exclude_host((!self.host).into());
        attributes.set_exclude_user((!self.user).into());
        attributes.set_exclude_kernel((!self.kernel).into());
        attributes
    }
}

/// An event whose count is exact, or else absent.
pub struct Counter(Event);

impl Counter {
    /// One that is not pinned gives way to the guest's events.
    pub fn on_this_thread(code: EventCode, scope: Scope, is_pinned: bool) -> io::Result<Self> {
        let mut attributes = scope.attributes(code);
        attributes.set_pinned(is_pinned.into());
        Event::open(attributes, THIS_THREAD, None).map(Self)
    }

    /// Also counts the threads that it starts from now on.
    pub fn on_thread(thread: i32, code: EventCode, scope: Scope) -> io::Result<Self> {
        let mut attributes = scope.attributes(code);
        attributes.set_pinned(1);
        attributes.set_inherit(1);
        Event::open(attributes, thread, None).map(Self)
    }

    /// Gives `None` if it has been without a hardware counter. On a hybrid's other core type a
    /// pinned event does not fail, but waits.
    #[inline(never)]
    pub fn read(&self) -> Option<u64> {
        let [count, enabled, running] = self.0.read()?;
        (enabled <= running + RESCHEDULING_NANOS).then_some(count)
    }
}

/// A counter of this thread that can be read without a system call, where the host allows that.
pub struct MappedCounter {
    pub counter: Counter,
    page: Mapping,
    /// The bits above the hardware counter's width.
    unused_bits: u32,
}

impl MappedCounter {
    pub fn new(counter: Counter) -> io::Result<Self> {
        // As it maps a running event, the kernel can be interrupted between the offset's two parts.
        counter.0.set_enabled(false)?;
        let page = Mapping::new(&counter.0)?;
        counter.0.set_enabled(true)?;
        Ok(Self {
            unused_bits: u64::BITS.wrapping_sub(page.counter_width().into()) % u64::BITS,
            counter,
            page,
        })
    }

    /// A value that means something only to [`Self::since`].
    #[inline]
    pub fn mark(&self) -> Option<u64> {
        self.page.count().or_else(|| self.counter.read())
    }

    /// The events since `mark`. Gives `None` if the count is lost, or has fallen.
    #[inline]
    pub fn since(&self, mark: u64) -> Option<u64> {
        let rise = self.mark()?.wrapping_sub(mark) << self.unused_bits;
        (rise.cast_signed() >> self.unused_bits).try_into().ok()
    }
}
