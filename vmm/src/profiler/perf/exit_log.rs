//! The latest VM exits of this thread, from KVM's tracepoint.

use std::io;

use vpmc::perf_event::{self, Event, Recent, THIS_THREAD, Words, sys};

use crate::profiler::protocol::Tracepoint;
use crate::profiler::sample::Exit;

/// The kernel interrupts itself each time that it has filled them.
const PAGES: usize = 8;
const ISA_VMX: u32 = 1;
/// The time and the length come before a tracepoint's fields.
const FIELDS_START: u16 = 12;

pub struct ExitLog {
    _event: Event,
    pages: Recent,
    format: Tracepoint,
}

impl ExitLog {
    pub fn new(format: Tracepoint) -> io::Result<Self> {
        let mut attributes = perf_event::attributes();
        (attributes.type_, attributes.config) = (sys::PERF_TYPE_TRACEPOINT, format.id);
        attributes.sample_period = 1;
        attributes.sample_type = (sys::PERF_SAMPLE_TIME | sys::PERF_SAMPLE_RAW).into();
        attributes.set_write_backward(1);
        attributes.set_watermark(1);
        attributes.wakeup_watermark = u32::MAX;
        let event = Event::open(attributes, THIS_THREAD, None)?;
        Ok(Self {
            pages: Recent::with_pages(&event, PAGES)?,
            _event: event,
            format,
        })
    }

    /// The exit that the host was working on at `time`, when it took a sample.
    ///
    /// KVM logs an exit some way into its handling, so it may be later than that. But the guest
    /// cannot have run since, as the sample's interrupt was waiting. So only an exit for an
    /// interrupt can be too late.
    pub fn at(&self, time: u64) -> Option<Exit> {
        let samples = (self.pages.records()).filter(|(it, _)| it.kind == sys::PERF_RECORD_SAMPLE);
        let exits = samples.filter_map(|(it, body)| Some((it.words[0], self.exit_in(&body)?)));
        let mut later = None;
        for (logged, exit) in exits {
            if logged <= time {
                return later.or(Some(exit));
            }
            later = Some(exit).filter(|it| !it.is_for_the_host()).or(later);
        }
        later
    }

    fn exit_in(&self, body: &Words) -> Option<Exit> {
        let field = |offset: u16| {
            let start = offset.checked_add(FIELDS_START)?;
            let word = body.clone().nth((start / 8).into())?;
            u32::try_from(word >> (start % 8 * 8) & 0xffff_ffff).ok()
        };
        let reason = field(self.format.reason)?;
        Some(match field(self.format.isa)? {
            ISA_VMX => Exit::Vmx((reason & 0xffff) as u16),
            _ => Exit::Svm(reason),
        })
    }
}
